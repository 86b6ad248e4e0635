#include "gpu/importer.h"

#include <pthread.h>

#include <csignal>
#include <utility>

namespace clique {

Importer::Importer(DeviceApi api, Block& block, IpcTables tables, u64 own_process)
    : tables(tables), block(block), api_(std::move(api)), own_process_(own_process),
      imports_(block.size * ALL_EXPORT_ROWS), thread_(std::make_unique<std::thread>(&Importer::run, this)) {}

void Importer::stop() {
  if (getpid() != pid_) static_cast<void>(thread_.release());  // a forked child has no such thread
  if (!thread_ || stopping_.exchange(true)) return;
  tables.ring(bit(block.rank), IpcTables::kImportThread);
  thread_->join();
}

void Importer::run() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "clique-import");
  api_.adopt_thread();
  u32& bell = tables.bell(block.rank, IpcTables::kImportThread);
  for (u32 seen = load_acquire(bell); !stopping_; seen = load_acquire(bell)) {
    serve();
    while (load_acquire(bell) == seen) futex_wait(bell, seen, 999'000'000);
  }
}

void Importer::serve() {
  const std::lock_guard lock(mutex_);
  for_each_rank(block.peers, [&](u32 owner) {
    const bool gone = load_acquire(block.ranks[owner].state) >= State::LEFT;
    for (u32 row = 0; row < ALL_EXPORT_ROWS; ++row) {
      Import& import = imports_[owner * ALL_EXPORT_ROWS + row];
      const u32 generation = gone ? 0 : load_acquire(tables.row(owner, row).generation);
      if (generation == IpcTables::generation_in(import.name)) continue;
      if (import.name) withdrawn_.push_back(import);
      import = {owner};
      if (generation) start_import(import, row, generation);
    }
  });
}

void Importer::start_import(Import& import, u32 row, u32 generation) {
  const ExportRow& shared = tables.row(import.owner, row);
  const ExportRow offer = shared;
  fence();
  if (load_acquire(shared.generation) != generation || !(offer.importers & bit(block.rank))) return;
  import.name = IpcTables::name(generation, row);
  if ((import.pending = offer.kind != ExportRow::kIpc)) return;
  u64 base = offer.base;
  if (!(own_process_ & bit(import.owner))) opened += (base = import.opened = api_.open_handle(offer.handle)) != 0;
  if (!base) block.check_lives();  // so that a death is reported as one
  store_release(tables.answer(block.rank, import.owner, row), IpcTables::name(generation, 0) | (base ? base : kCannotMap));
}

void Importer::answer(u32 owner, u64 name, u64 value) {
  const std::lock_guard lock(mutex_);
  const u32 row = IpcTables::row_in(name);
  Import& import = imports_.at(owner * ALL_EXPORT_ROWS + row);
  if (import.name != name) return;
  import.pending = value != kCannotMap && value < kLeastAddress;
  store_release(tables.answer(block.rank, owner, row), IpcTables::name(IpcTables::generation_in(name), 0) | value);
  tables.ring(bit(owner), IpcTables::kReclaimer);
}

std::vector<Import> Importer::pending() {
  const std::lock_guard lock(mutex_);
  std::vector<Import> found;
  std::ranges::copy_if(imports_, std::back_inserter(found), &Import::pending);
  return found;
}

std::vector<Import> Importer::take_withdrawn() {
  const std::lock_guard lock(mutex_);
  if (stopping_)
    for (Import& import : imports_)
      if (import.name) withdrawn_.push_back(std::exchange(import, {}));
  return std::exchange(withdrawn_, {});
}

void Importer::forget(u32 owner, u64 name) {
  u64& word = tables.answer(block.rank, owner, IpcTables::row_in(name));
  if (const u64 old = load_acquire(word); IpcTables::generation_in(old) == IpcTables::generation_in(name)) replace(word, old, 0);
}

}  // namespace clique
