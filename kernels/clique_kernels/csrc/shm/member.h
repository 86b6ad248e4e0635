// A rank's place in a clique, as Python sees it. `_host.pyi` describes each method.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <span>
#include <string>

#include "shm/codec.h"
#include "shm/collectives.h"
#include "shm/p2p_ring.h"
#include "core/objects.h"
#include "core/op_sequencer.h"
#include "core/watchdog.h"

namespace clique {

// Work on more than this takes several microseconds, which other Python threads may have.
constexpr size_t kLongWorkBytes = 32 << 10;

// Keeps a Python object's memory, a mapping for instance, in place.
class Borrowed {
 public:
  Borrowed(nb::handle owner, size_t bytes);
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() {
    or_sleep_at_exit([&] { PyBuffer_Release(&view_); });  // a mapping is closed without the GIL
  }
  u8* data() const { return static_cast<u8*>(view_.buf); }

 private:
  Py_buffer view_;
};

// One rank's arrays in a call, and how many bytes of them go to and come from each rank.
// A collective that does not cut an array has its whole length as the first piece of `sends`.
struct Arrays {
  const u8* source;
  u8* target;
  const Partition &sends, &receives;
  bool scratch = false;  // the target is a private copy of the caller's array
};

class Member {
  Borrowed control_;
  std::unique_ptr<Borrowed> arena_;

 public:
  Member(nb::handle control, u32 rank, u32 size, u64 first_count);

  void configure(nb::handle arena, size_t one_shot_bytes, size_t slice_bytes, size_t ring_bytes,
                 u32 spins);
  void read_directly(size_t from_bytes, const std::vector<int>& pids) {
    tuning_.direct_bytes = from_bytes, tuning_.pids = pids;
  }
  void begin(const Signature& call);
  const Signature& call() const { return call_; }
  // One step of the current call. Every rank's message can then be read until the next.
  void step(std::span<const u8> message, Waiter& waiter);
  nb::bytes exchange(nb::bytes message);
  bool any_sees_newcomers();
  void run(const Arrays& arrays);
  void transfer(const Message& message);
  void fail(u32 kind, u64 culprits, const Signature& call, const std::string& text);
  void abort(const std::string& reason) { fail(Failure::ABORTED, bit(block.rank), {}, reason); }
  void disown();

  Block block;
  OpSequencer sequencer;
  std::unique_ptr<P2pRing> p2p;
  std::vector<Region> regions;
  std::unique_ptr<Watched> watched;
  u64 host_bytes = 0, messages = 0, symmetric_calls = 0;
  Tally tally;
  bool disowned = false;
  bool tore = false;  // a call failed after it had begun to overwrite its input

 private:
  void run_job(const Job& job, const Arrays& arrays);
  void clean_up(const Job& job, const Arrays& arrays);  // after it has failed
  void mark_if_torn(const Arrays& arrays);

  Steps steps_;
  Tuning tuning_;
  Signature call_{};
};

Loop find_loop(u8 dtype, u8 op);

void bind_process(nb::module_& module);
void bind_device(nb::module_& module);
void bind_ipc(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_p2p(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_codec(nb::module_& module);
void bind_experts(nb::module_& module);

inline PyObject* halted_type;

}  // namespace clique
