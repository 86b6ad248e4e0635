// Where every data call of a communicator enters, from any array library, and the queue for those
// that run in the background.
#pragma once

#include <deque>

#include "calls/call_desc.h"
#include "gpu/p2p_queue.h"

namespace clique {

class Engine {
 public:
  // `owner` is the rank's `CommEngine`. Across nodes it has no member, and takes every call as a `Call`.
  Engine(nb::object owner, u32 rank, u32 size, nb::object member);

  nb::object submit(const Traits& traits, const Arguments& given);

 private:
  nb::object check_and_run(const Traits& traits, const Arguments& given);
  bool has_newcomers();
  bool is_pythons(const CallDesc& call, const Arguments& given, bool async_op) const;
  void run_on_host(const CallDesc& call);
  nb::object queue_on_gpu(CallDesc& call, nb::handle stream, bool async_op);
  nb::object queue_message(const CallDesc& call, u64 stream, nb::handle find_stream, bool async_op);
  void check_torn(const CallDesc& call, nb::handle stream, bool async_op) const;
  template <class Body>
  void in_turn(Signature call, Body body);
  template <class Body>
  void or_abort(Body body);

  const nb::object owner_, member_owner_;
  Member* const member_;
  const u32 rank_, size_;
  nb::object gpu_engine_, gpu_queue_owner_, gpu_p2p_, p2p_queue_owner_;
  GpuQueue* gpu_queue_ = nullptr;
  P2pQueue* p2p_queue_ = nullptr;
  int device_ = -1;
};

// A checked collective on contiguous host arrays, which it keeps alive until another thread runs it.
class HostCall {
 public:
  HostCall(nb::object member, const CallDesc& call);
  void run(u64 number);

 private:
  const nb::object member_owner_, source_keeper_, target_keeper_;
  Member& member_;
  Signature signature_;
  const Partition sends_, receives_;
  const Arrays arrays_;
  const std::shared_ptr<Norm> norm_;
};

// Python functions that one thread runs in order. Threads wait here without the GIL, and are woken
// only when it is free, so that a job costs one wake-up. Every method is called with the GIL.
class JobQueue {
 public:
  // Returns how many jobs must have finished for this one to have.
  u64 push(nb::object job);
  // Runs jobs until it comes to None. Each has been let go of before it counts as finished.
  void serve();
  // Whether `count` jobs have finished within that time. A signal's handler may raise.
  bool wait(u64 count, double seconds);

  u64 pushed = 0, finished = 0;
  // For a thread that makes blocking calls for others, where cores are free: both sides yield for a
  // while before they sleep, which spares a short call two wake-ups.
  bool is_eager = false;

 private:
  void announce() { store_release(announced_, finished), wake(waiters_bell_); }

  std::deque<nb::object> jobs_;
  u64 announced_ = 0;  // `finished`, for threads without the GIL
  u64 awaited_ = 0;    // the latest `count` whose waiter has let go of the GIL
  u32 server_bell_ = 0, waiters_bell_ = 0;
};

// Makes the exception that is being handled a Python one.
nb::python_error current_error();

}  // namespace clique
