// The Python interface of the GPU queue and of what it uses. `_host.pyi` describes it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gpu/gpu_queue.h"
#include "gpu/markers.h"

namespace clique {
namespace {

using Words = std::vector<u64>;

void extend(nb::list& list, const Held& held) {
  for (const nb::object& each : held) list.append(each);
}

void bind_flights(nb::module_& module) {
  nb::class_<InflightOps>(module, "InflightOps")
      .def("__init__",
           [](InflightOps* self, const Streams& streams, u64 word, u64 on_device) {
             new (self) InflightOps(streams.api, {reinterpret_cast<const u64*>(word), on_device});
           })
      .def("__len__", [](InflightOps& self) { return self.queue.size(); })
      .def("follow", &InflightOps::follow)
      .def("add",
           [](InflightOps& self, u64 stream, u32 ticket, nb::bytes call, nb::list held) {
             InflightOp flight{ticket, unpack<Signature>(call)};
             for (const nb::handle each : held) flight.held.push_back(nb::borrow(each));
             self.add(std::move(flight), stream);
           })
      .def("sweep",
           [](InflightOps& self) {
             nb::list finished;
             const u64 all = self.added(), count = self.count_finished(all);
             for (const InflightOp& flight : self.land(count < all && self.stranded() ? all : count))
               finished.append(flight.to_python());
             return finished;
           })
      .def("signature_of",
           [](InflightOps& self, u32 ticket) -> nb::object {
             const auto found = std::ranges::find(self.queue, ticket, &InflightOp::ticket);
             if (found == self.queue.end()) return nb::none();
             return nb::bytes(&found->signature, sizeof(Signature));
           })
      .def("close", &InflightOps::close)
      .def_prop_ro("added", &InflightOps::added)
      .def_rw("replays_event", &InflightOps::replays_event)
      .def_ro("landed", &InflightOps::landed);
}

void bind_directory(nb::module_& module) {
  module.attr("BUFFER_DESC_BYTES") = sizeof(BufferDesc);
  nb::class_<Directory>(module, "Directory")
      .def("__init__", [](Directory* self, const Streams& streams, u32 rank) { new (self) Directory(streams.api, rank); })
      .def("add_region", &Directory::add_region)
      .def("drop_region", &Directory::drop_region)
      .def("exports_by_use", &Directory::exports_by_use)
      .def("clear", &Directory::clear)
      .def("declare",
           [](Directory& self, nb::handle handles, u64 address, u64 bytes, bool across, nb::list list) {
             Held held;
             const BufferDesc buffer = self.declare(handles, address, bytes, across, held);
             extend(list, held);
             return nb::bytes(&buffer, buffer.address ? sizeof buffer : 0);
           })
      .def("reach",
           [](Directory& self, nb::handle handles, u32 owner, nb::bytes declared, bool same_context, nb::list list) {
             Held held;
             const BufferDesc buffer = unpack<BufferDesc>(declared);
             const u64 address = same_context ? buffer.address : self.reach(handles, owner, buffer, held);
             extend(list, held);
             return address;
           })
      .def_ro("export_hits", &Directory::export_hits);
}

void bind_plan(nb::module_& module) {
  nb::class_<GpuPlan>(module, "GpuPlan")
      .def("__init__",
           [](GpuPlan* self, std::pair<bool, bool> spins, std::tuple<u64, u64, u64> limits,
              std::tuple<u32, u32, u32> grids, Words groups) {
             const auto [push, one_shot, two_shot] = limits;
             const auto [spin, move, long_move] = grids;
             new (self) GpuPlan{{spins.first, spins.second}, push, one_shot, two_shot, spin, move, long_move, groups};
           })
      .def("algorithm", [](const GpuPlan& self, u8 collective, u64 bytes, bool captured) {
        return int(self.algorithm(collective, bytes, captured));
      })
      .def("blocks", [](const GpuPlan& self, int algorithm, u64 bytes) { return self.blocks(Algorithm(algorithm), bytes); })
      .def("meeting_blocks", &GpuPlan::meeting_blocks);
  module.def("transfers", [](u8 collective, u32 size, u32 root, Words lengths, u32 rank, u32 workers) {
    Schedule schedule;
    schedule.assign(collective, size, root, lengths);
    nb::list all;
    for (const Transfer& each : schedule.transfers) {
      const auto [start, bytes] = each.part(each.bytes, rank, workers);
      const auto& [from, to] = each.ends;
      if (bytes) all.append(nb::make_tuple(from.ranks, from.offset + start, to.ranks, to.offset + start, bytes));
    }
    return all;
  });
  module.def("pack_move", [](nb::bytes comm, Words sources, Words targets, u64 bytes) {
    Moves moves(unpack<DeviceComm>(comm));
    if (!moves.has_room(sources.size() + targets.size())) throw nb::value_error("the move has too many ends");
    moves.add(sources, targets, bytes);
    return nb::bytes(&moves, sizeof moves);
  });
  module.def("pack_strided", [](u64 array, Axes axes, u64 start, u64 bytes, u64 packed, bool unpacks) {
    if (axes.empty() || axes.size() > MAX_AXES) throw nb::value_error("the array has too many axes");
    const StridedCopy copy(array, axes, start, bytes, packed, unpacks);
    return nb::make_tuple(copy.blocks(), nb::bytes(&copy, sizeof copy));
  });
}

template <void (DeviceBarrier::*half)() const>
void meet(GpuQueue& self, u32 ticket, u64 stream, bool captured) {
  LazyGilRelease gil;
  gil.before_blocking();
  (DeviceBarrier(self.setup.value(), self.api, self.member, gil, ticket, stream, captured).*half)();
}

}  // namespace

void bind_gpu(nb::module_& module) {
  bind_flights(module), bind_directory(module), bind_plan(module);
  module.def("ticket", ticket_of);
  nb::class_<GpuQueue>(module, "GpuQueue")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::object>())
      .def("set_up",
           [](GpuQueue& self, const GpuPlan& plan, nb::bytes comm, u64 staging_offset, u64 staging_bytes,
              bool through_host, bool announces, Words events, nb::dict common) {
             const auto kernel = [&](const char* name) { return nb::cast<u64>(common[name]); };
             self.setup = {plan, unpack<DeviceComm>(comm), staging_offset, staging_bytes, through_host, announces,
                           events, kernel("meet"), kernel("admit"), kernel("dismiss"), kernel("strided")};
           })
      .def("enter", meet<&DeviceBarrier::enter>)
      .def("leave", meet<&DeviceBarrier::leave>)
      .def_rw("calls", &GpuQueue::calls)
      .def_rw("captured_calls", &GpuQueue::captured_calls)
      .def_ro("staged_calls", &GpuQueue::staged_calls)
      .def_ro("symmetric_calls", &GpuQueue::symmetric_calls)
      .def_ro("bytes", &GpuQueue::bytes)
      .def_rw("raised_in", &GpuQueue::raised_in);
}

}  // namespace clique
