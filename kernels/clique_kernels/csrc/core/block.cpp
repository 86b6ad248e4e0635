#include "core/block.h"

#include <cstddef>
#include <cstring>

namespace clique {

// Every party has a report of its own, because neither the daemon (which uses pwrite) nor a GPU
// can compare and swap here. Index 0 is the daemon's; each rank then has two.
const Report& Block::report(u32 index) const {
  if (index == 0) return header.daemon_report;
  const RankBlock& reporter = ranks[(index - 1) / 2 % size];
  return index % 2 ? reporter.host_report : reporter.device_report;
}

void Block::fail(Report report) {
  std::lock_guard lock(reporting_);
  if (!failure_report()) {
    constexpr size_t body = offsetof(Report, reporter);
    report.reporter = rank;
    std::memcpy(reinterpret_cast<u8*>(&me.host_report) + body,
                reinterpret_cast<u8*>(&report) + body, sizeof report - body);
    store_release(me.host_report.kind, report.kind);
    replace(header.failure_report, 0, 2 * rank + 2);
    store_release(header.halt, 1);
  }
  force_gates();
  wake_sleepers();
}

const Report* Block::failure_report() {
  if (!halted()) return nullptr;
  for (u32 index = 0; index <= 2 * size && !load_acquire(header.failure_report); ++index)
    if (load_acquire(report(index).kind)) replace(header.failure_report, 0, index + 1);
  const u32 chosen = load_acquire(header.failure_report);
  return &report(chosen ? chosen - 1 : 0);
}

void Block::mark_dead(u64 mask) {
  u64 lost = 0;
  for (u32 peer = 0; peer < size; ++peer)
    if (mask & bit(peer) && load_acquire(ranks[peer].state) == State::ACTIVE) lost |= bit(peer);
  // The report comes first, so that whoever sees DEAD also sees why.
  if (lost) fail(blame(Failure::LOST, lost));
  for (u32 peer = 0; peer < size; ++peer) {
    if (!(mask & bit(peer))) continue;
    replace(ranks[peer].state, State::ACTIVE, State::DEAD);
    replace(ranks[peer].state, State::CLOSING, State::LEFT);
  }
}

void Block::check_lives() {
  u64 ended = 0;
  for (u32 peer = 0; peer < size; ++peer)
    if (load_acquire(ranks[peer].life) & FUTEX_OWNER_DIED) ended |= bit(peer);
  if (ended) mark_dead(ended);
}

// Rank 0 works only while every rank is at its gate, and looks at the failure record first.
void Block::force_gates(bool impatient) {
  fence();
  bool at_work = !impatient;
  for (u32 peer = 0; peer < size; ++peer) at_work &= load_acquire(ranks[peer].arrive.passed) != 0;
  for (u32 peer = 0; peer < size; ++peer) {
    store_release(ranks[peer].arrive.forced, 1);
    if (!at_work) store_release(ranks[peer].release.forced, 1);
  }
}

}  // namespace clique
