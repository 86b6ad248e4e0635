// The Python interface of exports and imports. `_host.pyi` describes it.
#include <nanobind/stl/vector.h>

#include "gpu/directory.h"
#include "gpu/importer.h"
#include "gpu/markers.h"
#include "shm/member.h"

namespace clique {
namespace {

using Released = nb::call_guard<WithoutGil>;

// One rank's part in the tables.
struct OwnTables : IpcTables {
  OwnTables(u64 address, u32 rank, u32 size) : IpcTables(address, size), rank(rank) {}

  ExportRow& own(u64 name) const { return row(rank, row_in(name)); }

  // A row is taken in turn, and each time gets its next generation.
  u64 publish(u32 index, u32 kind, bool awaited, u64 importers, u64 base, u64 pieces, u64 piece_bytes, nb::bytes handle) {
    u32& generation = generations.at(index);
    generation = generation % ((1u << (63 - kGenerationShift)) - 1) + 1;
    row(rank, index) = {0, 0, kind, awaited, importers, base, pieces, piece_bytes, unpack<IpcHandle>(handle)};
    store_release(row(rank, index).generation, generation);
    ring(importers, kImportThread);
    return name(generation, index);
  }

  const u32 rank;
  std::array<u32, ALL_EXPORT_ROWS> generations{};
  u32 heard = 0;
};

void bind_tables(nb::module_& module) {
  module.def("ipc_table_bytes", IpcTables::bytes_per_rank);
  module.attr("LONGEST_EXPORT") = 1ull << kRowShift;
  nb::class_<OwnTables>(module, "IpcTables")
      .def(nb::init<u64, u32, u32>())
      .def("publish", &OwnTables::publish)
      .def("offer",
           [](OwnTables& self, u64 name, u32 offered, nb::bytes handles) {
             if (self.own(name).generation != IpcTables::generation_in(name)) return;  // withdrawn meanwhile
             self.own(name).handle = unpack<IpcHandle>(handles);
             store_release(self.own(name).offered, offered);
             self.ring(self.own(name).importers, IpcTables::kReclaimer);
           })
      .def("withdraw",
           [](OwnTables& self, u64 name) {
             store_release(self.own(name).generation, 0);
             fence();
             self.ring(self.own(name).importers, IpcTables::kImportThread);
           })
      .def("pieces_mapped",
           [](OwnTables& self, u64 name, u64 importers, u64 pieces) {
             std::vector<i64> counts;
             for_each_rank(importers, [&](u32 importer) {
               const u64 value = self.answer_to(importer, self.rank, name);
               counts.push_back(value >= kLeastAddress ? pieces : value ? value - kPiecesMapped : 0);
             });
             return counts;
           })
      .def("wake_reclaimers", [](OwnTables& self, u64 ranks) { self.ring(ranks, IpcTables::kReclaimer); })
      .def(
          "sleep",
          [](OwnTables& self, double seconds) {
            u32& bell = self.bell(self.rank, IpcTables::kReclaimer);
            futex_wait(bell, self.heard, seconds * 1e9);
            self.heard = load_acquire(bell);
          },
          Released());
}

void bind_importer(nb::module_& module) {
  nb::class_<Importer>(module, "Importer")
      .def(
          "__init__",
          [](Importer* self, const Streams& streams, Member& member, const OwnTables& tables, u64 own_process) {
            new (self) Importer(streams.api, member.block, tables, own_process);
          },
          nb::keep_alive<1, 3>())
      .def("stop", &Importer::stop, Released())
      .def("pending",
           [](Importer& self) {
             nb::list all;
             for (const Import& each : without_gil([&] { return self.serve(), self.pending(); })) {
               const ExportRow& row = self.tables.row(each.owner, IpcTables::row_in(each.name));
               const u32 offered = load_acquire(row.offered);
               const nb::tuple offer = nb::make_tuple(each.owner, each.name, row.kind, bool(row.awaited), row.pieces, row.piece_bytes,
                                                      offered, nb::bytes(&row.handle, sizeof row.handle));
               fence();
               if (load_acquire(row.generation) == IpcTables::generation_in(each.name)) all.append(offer);
             }
             return all;
           })
      .def(
          "answer",
          [](Importer& self, u32 owner, u64 name, u64 address, u64 pieces) {
            self.answer(owner, name, address ? address : pieces ? kPiecesMapped + pieces : kCannotMap);
          },
          Released())
      .def("take_withdrawn",
           [](Importer& self) {
             nb::list all;
             for (const Import& each : without_gil([&] { return self.take_withdrawn(); }))
               all.append(nb::make_tuple(each.owner, each.name, each.opened));
             return all;
           })
      .def("forget", &Importer::forget)
      .def_prop_ro("opened", [](Importer& self) { return self.opened.load(); });
}

void bind_directory(nb::module_& module) {
  nb::class_<Directory>(module, "Directory")
      .def("__init__",
           [](Directory* self, const Streams& streams, const OwnTables& tables) {
             new (self) Directory(streams.api, tables, tables.rank);
           })
      .def("add_region", [](Directory& self, u64 id, std::vector<u64> bases, u64 stride) { self.add_region({id, bases, stride}); })
      .def("drop_region", &Directory::drop_region)
      .def("exports_by_use", &Directory::exports_by_use)
      .def("clear", &Directory::clear)
      .def_ro("export_hits", &Directory::export_hits);
}

}  // namespace

void bind_ipc(nb::module_& module) { bind_tables(module), bind_importer(module), bind_directory(module); }

}  // namespace clique
