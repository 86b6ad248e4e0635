// The Python interface of GPU messages. `_host.pyi` describes it.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include "gpu/p2p_queue.h"

namespace clique {

void bind_p2p(nb::module_& module) {
  module.attr("TRANSFER_SCRATCH_BYTES") = sizeof(TransferScratch) * kP2pSlots;
  nb::enum_<Finishing>(module, "Finishing").value("NONE", Finishing::kNone).value("MATCHED", Finishing::kMatched).value("ALL", Finishing::kAll);
  nb::class_<P2pOp>(module, "P2pOp");
  nb::class_<P2pQueue>(module, "P2pQueue")
      .def("__init__",
           [](P2pQueue* self, nb::handle queue, nb::bytes comm, std::tuple<u64, u64, u64, u64, u64> memory, nb::dict common) {
             const auto [tables, on_device, answers, scratch, stream] = memory;
             new (self) P2pQueue(queue, {unpack<DeviceComm>(comm), tables, on_device, answers, scratch, stream,
                                         nb::cast<u64>(common["transfer"]), nb::cast<u64>(common["strided"])});
           })
      .def("__len__", [](P2pQueue& self) { return self.live.size() + self.starting.size(); })
      .def("finish",
           [](P2pQueue& self, const P2pQueue::Op& op, u64 stream) {
             const Selection selection(self.api());
             self.finish(op, stream);
             if (self.has_failed(*op)) throw Halted{};
           })
      .def("sweep", &P2pQueue::sweep)
      .def("is_finishing", &P2pQueue::is_finishing)
      .def("holds_a_stream", &P2pQueue::holds_a_stream)
      .def("has_lost_one",
           [](P2pQueue& self, bool any) {
             return (any ? self.lost_any : self.lost_one) || std::ranges::any_of(self.live, [&](const auto& op) { return op->signature.captured && self.has_failed(*op); });
           })
      .def("unmatched", [](P2pQueue& self) { return reinterpret_cast<u64>(self.unmatched()); })
      .def("check_unmatched", &P2pQueue::check_unmatched)
      .def("drop_unmatched", &P2pQueue::drop_unmatched)
      .def("may_be_linked_later", &P2pQueue::may_be_linked_later)
      .def("show_card",
           [](P2pQueue& self, u32 rank, nb::bytes card) {
             P2pTable& table = self.table(rank);
             std::ranges::copy(unpack<std::array<u8, sizeof table.card>>(card), table.card);
             store_release(table.has_card, 1), fence();
           })
      .def("card",
           [](P2pQueue& self, u32 rank) {
             const P2pTable& table = self.table(rank);
             return nb::bytes(table.card, load_acquire(table.has_card) ? sizeof table.card : 0);
           })
      .def("give_verdict", [](P2pQueue& self, u32 rank, u32 on, u8 verdict) { store_release(self.table(rank).verdicts[on], verdict), fence(); })
      .def("verdict", [](P2pQueue& self, u32 rank, u32 on) { return load_acquire(self.table(rank).verdicts[on]); })
      .def_ro("serial", &P2pQueue::serial)
      .def_ro("graphs", &P2pQueue::graphs);
}

}  // namespace clique
