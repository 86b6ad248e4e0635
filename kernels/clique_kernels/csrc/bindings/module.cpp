// The extension's Python interface. `_host.pyi` describes it.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings/engine.h"
#include "calls/rows.h"

using namespace clique;

namespace {

void reduce_with(const std::string& name, u8 dtype, u8 op, const std::vector<uintptr_t>& sources,
                 uintptr_t target, size_t bytes) {
  for (const InstructionSet& set : instruction_sets()) {
    const Loop loop = set.name == name ? set.find(dtype, op) : nullptr;
    if (!loop) continue;
    u8* const out = reinterpret_cast<u8*>(target);
    return loop(reinterpret_cast<const u8* const*>(sources.data()), sources.size(), &out, 1, bytes);
  }
  throw nb::value_error("no such loop");
}

Signature signature(nb::bytes packed) { return unpack<Signature>(packed); }

using Lengths = const std::vector<size_t>&;

Partition pieces(const Member& self, Lengths bytes) {
  return Partition(self.block.size, [&](u32 rank) { return rank < bytes.size() ? bytes[rank] : 0; });
}

Message message(nb::bytes call, uintptr_t address, size_t bytes) {
  return {signature(call), reinterpret_cast<u8*>(address), bytes};
}

void raise_flag(void* flag) { store_release(*static_cast<u32*>(flag), 1); }

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Halted&) {
    current_error().restore();
  } catch (const std::system_error&) {
    current_error().restore();
  }
}

}  // namespace

NB_MODULE(_host, module) {
  nb::set_leak_warnings(false);  // daemon threads may hold a Member at exit
  halted_type = PyErr_NewException("clique_kernels._host.Halted", nullptr, nullptr);
  module.attr("Halted") = nb::handle(halted_type);
  nb::register_exception_translator(translate);

  bind_process(module);
  bind_device(module);
  bind_ipc(module);
  bind_gpu(module);
  bind_p2p(module);
  bind_calls(module);
  bind_codec(module);
  bind_experts(module);
  module.def("row_code", [](Lengths lengths) { return row_code<size_t>(lengths); });
  module.def("read_process", [](int pid, u64 address, size_t bytes) {
    std::vector<u8> found(bytes);
    const bool allowed = read_process(pid, found.data(), reinterpret_cast<const u8*>(address), bytes);
    return nb::bytes(found.data(), allowed ? bytes : 0);
  });
  module.def("reduce_with", reduce_with);
  module.def("normalize_with", [](const std::string& name, u8 dtype, nb::bytes rows) {
    for (const InstructionSet& set : instruction_sets())
      if (set.name == name) set.normalize(dtype, unpack<NormRows>(rows));
  });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.attr("RING_HEADER_BYTES") = P2pRing::kRingHeaderBytes;
  module.attr("RAISE_FLAG") = reinterpret_cast<uintptr_t>(raise_flag);

  nb::class_<Member>(module, "Member")
      .def(nb::init<nb::handle, u32, u32, u64>())
      .def("configure", &Member::configure)
      .def("read_directly", &Member::read_directly)
      .def("take", [](Member& self) { return self.sequencer.take(); })
      .def("skip", [](Member& self, u64 call) { self.sequencer.skip(call); })
      .def("begin", [](Member& self, nb::bytes call) { self.begin(signature(call)); })
      .def("signature",
           [](Member& self) {
             return nb::bytes(reinterpret_cast<const char*>(&self.call()), sizeof(Signature));
           })
      .def("finish", [](Member& self, u64 call) { self.sequencer.finish(call); })
      .def("exchange", &Member::exchange)
      .def("run",
           [](Member& self, uintptr_t source, uintptr_t target, Lengths sends, Lengths receives, bool scratch) {
             const auto data = [](uintptr_t address) { return reinterpret_cast<u8*>(address); };
             self.run({data(source), data(target), pieces(self, sends), pieces(self, receives), scratch});
           })
      .def("transfer",
           [](Member& self, nb::bytes call, uintptr_t address, size_t bytes) {
             self.transfer(message(call, address, bytes));
           })
      .def("post",
           [](Member& self, nb::bytes call, uintptr_t address, size_t bytes) {
             const Message posted = message(call, address, bytes);
             ++submitted.count;
             return without_gil([&] { return self.p2p->post(posted); });
           })
      .def("collect",
           [](Member& self) {
             LazyGilRelease gil;
             gil.before_blocking();
             return self.p2p->collect(gil);
           })
      .def("check_wait",
           [](Member& self, nb::bytes call, u64 waited_ns) {
             self.p2p->check_wait(signature(call), waited_ns);
           })
      .def("take_sender", [](Member& self, u64 number) { return self.p2p->take_sender(number); })
      .def("probe", [](Member& self, u64 tag) { return without_gil([&] { return self.p2p->probe(tag); }); })
      .def("matched", [](Member& self, u32 peer) { return self.p2p->matched(peer); })
      .def("refuse_unaddressed", [](Member& self) { ++submitted.count, self.p2p->refuse_unaddressed(); })
      .def("start_exit", [](Member& self) { replace(self.block.exiting_since_ns, 0, awake_ns()); })
      .def("exit_grace_is_over",
           [](Member& self, u64 waited_ns) { return exit_grace_is_over(self.block, waited_ns); })
      .def("add_region",
           [](Member& self, u64 id, uintptr_t base, size_t stride) {
             self.regions.push_back({id, reinterpret_cast<u8*>(base), stride});
           })
      .def("drop_region",
           [](Member& self, u64 id) {
             std::erase_if(self.regions, [=](const Region& region) { return region.id == id; });
           })
      .def("fail",
           [](Member& self, u32 kind, u64 culprits, nb::bytes call, const std::string& text) {
             self.fail(kind, culprits, signature(call), text);
           })
      .def("abort", &Member::abort)
      .def("disown", &Member::disown)
      .def("halted", [](Member& self) { return self.block.halted(); })
      .def("idle", [](Member& self) { return self.sequencer.at_rest(); })
      .def("next_call", [](Member& self) { return self.sequencer.taken(); })
      .def("failure_report",
           [](Member& self) -> nb::object {
             const Report* report = self.block.failure_report();
             if (!report) return nb::none();
             return nb::bytes(reinterpret_cast<const char*>(report), sizeof *report);
           })
      .def("state",
           [](Member& self, u32 rank) {
             return load_acquire(self.block.ranks[rank % self.block.size].state);
           })
      .def("advance_state",
           [](Member& self, u32 state) {
             if (load_acquire(self.block.me.state) < state) store_release(self.block.me.state, state);
             self.block.wake_sleepers();
           })
      .def("set_timeout", [](Member& self, u64 ns) { store_release(self.block.me.timeout_ns, ns); })
      .def("acknowledge", [](Member& self) { store_release(self.block.me.acknowledged, 1); })
      .def("all_acknowledged",
           [](Member& self) {
             for (u32 rank = 0; rank < self.block.size; ++rank) {
               const RankBlock& peer = self.block.ranks[rank];
               if (!load_acquire(peer.acknowledged) && load_acquire(peer.state) < State::LEFT)
                 return false;
             }
             return true;
           })
      .def("watch",
           [](Member& self, std::vector<u64> processes, const std::map<u32, int>& pidfds) {
             self.watched = std::make_unique<Watched>(self.block, std::move(processes), pidfds);
           })
      .def("watch_device",
           [](Member& self) {
             if (self.watched) self.watched->watch_device();
           })
      .def("stop_watching", [](Member& self) { self.watched.reset(); })
      .def_ro("tore", &Member::tore)
      .def_ro("tally", &Member::tally)
      .def_ro("host_bytes", &Member::host_bytes)
      .def_ro("messages", &Member::messages)
      .def_ro("symmetric_calls", &Member::symmetric_calls);
}
