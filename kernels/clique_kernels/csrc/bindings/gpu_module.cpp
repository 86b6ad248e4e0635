// The Python interface of the GPU queue and of what it uses. `_host.pyi` describes it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "calls/norm.h"
#include "gpu/gpu_queue.h"
#include "gpu/markers.h"
#include "gpu/work.h"

namespace clique {
namespace {

using Words = std::vector<u64>;

void bind_inflight(nb::module_& module) {
  nb::class_<InflightOps>(module, "InflightOps")
      .def("__init__",
           [](InflightOps* self, const Streams& streams, u64 word, u64 on_device) {
             new (self) InflightOps(streams.api, {reinterpret_cast<const u64*>(word), on_device});
           })
      .def("__len__", [](InflightOps& self) { return self.queue.size(); })
      .def("follow", &InflightOps::follow)
      .def("add",
           [](InflightOps& self, u64 stream, u32 seq, nb::bytes call, nb::list held) {
             InflightOp op{seq, unpack<Signature>(call)};
             for (const nb::handle each : held) op.held.push_back(nb::borrow(each));
             self.add(std::move(op), stream);
           })
      .def("sweep",
           [](InflightOps& self) {
             nb::list finished;
             const u64 all = self.added(), count = self.count_finished(all);
             for (const InflightOp& op : self.retire(count < all && self.broken() ? all : count))
               finished.append(op.to_python());
             return finished;
           })
      .def("signature_of",
           [](InflightOps& self, u32 tag) -> nb::object {
             const auto found = std::ranges::find_if(
                 self.queue, [&](const InflightOp& each) { return tag_of(each.signature) == tag; });
             if (found == self.queue.end()) return nb::none();
             return nb::bytes(&found->signature, sizeof(Signature));
           })
      .def("close", &InflightOps::close)
      .def_prop_ro("added", &InflightOps::added)
      .def_rw("replays_event", &InflightOps::replays_event)
      .def_ro("completed", &InflightOps::completed);
}

void bind_plan(nb::module_& module) {
  nb::class_<GpuPlan>(module, "GpuPlan")
      .def("__init__",
           [](GpuPlan* self, std::pair<bool, bool> spins, std::tuple<u64, u64, u64, u64> limits,
              std::tuple<u32, u32, u32, u32, u32, u32> grids, Words groups) {
             const auto [push, one_shot, two_shot, fused] = limits;
             const auto [pushing, block_bytes, cluster, spin, move, long_move] = grids;
             new (self) GpuPlan{{spins.first, spins.second}, push, one_shot, two_shot, fused, pushing, block_bytes, cluster, spin, move, long_move, groups};
           })
      .def("fuses", &GpuPlan::fuses)
      .def("algorithm", [](const GpuPlan& self, u8 collective, u64 bytes, bool captured) {
        return int(self.algorithm(collective, bytes, captured));
      })
      .def("blocks", [](const GpuPlan& self, int algorithm, u64 bytes) { return self.blocks(Algorithm(algorithm), bytes); })
      .def("move_grid", &GpuPlan::move_grid);
  module.def("share", [](u8 collective, u32 root, Words lengths, u32 rank, u32 workers) {
    ArrayTable table;
    const u32 size = lengths.size();
    const Partition cuts(size, [&](u32 piece) { return lengths[piece]; });
    const Work work = Share(traits_of(collective), size, root, cuts, lengths.at(0), rank, workers, table).work;
    nb::list pieces;
    for (u32 piece = work.pieces.first; piece < work.pieces.first + work.pieces.count; ++piece)
      pieces.append(nb::make_tuple(table.rows[piece].start, table.rows[piece + 1].start, work.counts[0], work.counts[1]));
    return pieces;
  });
  module.def("pack_move", [](nb::bytes comm, Words sources, Words targets, u64 bytes) {
    Moves moves(unpack<DeviceComm>(comm));
    moves.comm.size = std::max(sources.size(), targets.size());
    if (moves.comm.size > kMaxRanks) throw nb::value_error("the move has too many ends");
    const u16 givers = sources.size(), takers = targets.size();
    moves.work = {{{0, givers}, {0, takers}}, {0, 1}, {givers, takers}, kMaxRanks, false};
    moves.table = {}, moves.table.rows[1].start = bytes;
    for (u32 side : {0, 1})
      for (u32 rank = 0; const u64 address : side ? targets : sources) moves.table.rows[rank++].arrays[side] = address;
    return nb::bytes(&moves, sizeof moves);
  });
  module.def("pack_strided", [](u64 array, Axes axes, u64 start, u64 bytes, u64 packed, bool unpacks) {
    if (axes.empty() || axes.size() > MAX_AXES) throw nb::value_error("the array has too many axes");
    const StridedCopy copy(array, axes, start, bytes, packed, unpacks);
    return nb::make_tuple(copy.blocks(), nb::bytes(&copy, sizeof copy));
  });
}

void meet(GpuQueue& self, u64 stream, bool leaves) {
  WithoutGil released;
  const DeviceBarrier barrier(self.setup.value(), self.api, self.member, released.gil, self.member.call(), stream);
  leaves ? barrier.leave(0) : barrier.enter();
}

}  // namespace

void bind_gpu(nb::module_& module) {
  bind_inflight(module), bind_plan(module);
  nb::class_<Norm>(module, "Norm")
      .def("run_on_host", &Norm::run_on_host, nb::call_guard<WithoutGil>())
      .def("queue",
           [](const Norm& self, const Streams& streams, u64 kernel, u64 strided, u64 stream) {
             without_gil([&] { self.queue(streams.api, kernel, strided, stream, false); });
           })
      .def_prop_ro("residual", [](const Norm& self) { return self.operands[Norm::kResidual].array; })
      .def_ro("producers", &Norm::producers);
  module.def("seq", seq_of);
  module.def("tag", [](nb::bytes call) { return tag_of(unpack<Signature>(call)); });
  module.def("add_reasons_to_wait", [](int count) { GpuQueue::reasons_to_wait += count; });
  module.def("set_freeing", [](bool freeing) { GpuQueue::freeing = freeing; });
  module.def("set_frees_are_ordered", [](bool ordered) { GpuQueue::frees_are_ordered = ordered; });
  nb::class_<GpuQueue>(module, "GpuQueue")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::object, bool, bool, u64>())
      .def("set_up",
           [](GpuQueue& self, const GpuPlan& plan, nb::bytes comm, u64 answers, std::tuple<u64, u64, u64> staging,
              bool through_host, bool announces, bool launches_early, Words events, nb::dict common) {
             const auto kernel = [&](const char* name) { return nb::cast<u64>(common[name]); };
             const auto [address, bytes, round_bytes] = staging;
             self.setup = {plan, unpack<DeviceComm>(comm), answers, address, bytes, round_bytes, through_host, announces,
                           launches_early, events, kernel("barrier_only"), kernel("enter"), kernel("gate_check"), kernel("gate_release"), kernel("strided")};
           })
      .def("log", [](GpuQueue& self) { self.log(self.member.call()); })
      .def("find_call",
           [](GpuQueue& self, u32 tag) -> nb::object {
             const std::optional<Signature> call = find_call(self.member.block, tag);
             if (!call) return nb::none();
             return nb::bytes(&*call, sizeof *call);
           })
      .def("waits_for_a_peer", &GpuQueue::waits_for_a_peer)
      .def("enter", [](GpuQueue& self, u64 stream) { meet(self, stream, false); })
      .def("leave", [](GpuQueue& self, u64 stream) { meet(self, stream, true); })
      .def_ro("eager_calls", &GpuQueue::eager_calls)
      .def_rw("calls", &GpuQueue::calls)
      .def_rw("captured_calls", &GpuQueue::captured_calls)
      .def_ro("staged_calls", &GpuQueue::staged_calls)
      .def_ro("symmetric_calls", &GpuQueue::symmetric_calls)
      .def_ro("bytes", &GpuQueue::bytes)
      .def_rw("raised_in", &GpuQueue::raised_in);
}

}  // namespace clique
