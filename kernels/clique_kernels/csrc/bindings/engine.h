// Where every data call of a communicator enters, from any array library.
#pragma once

#include "calls/call_desc.h"
#include "gpu/gpu_queue.h"

namespace clique {

class Engine {
 public:
  // `owner` is the rank's `CommEngine`. Across nodes it has no member, and takes every call as a `Call`.
  Engine(nb::object owner, u32 rank, u32 size, nb::object member);

  nb::object submit(const Traits& traits, const Arguments& given);

 private:
  nb::object check_and_run(const Traits& traits, const Arguments& given);
  bool is_pythons(const CallDesc& call, const Arguments& given, bool async_op) const;
  void run_on_host(const CallDesc& call);
  nb::object queue_on_gpu(CallDesc& call, nb::handle stream, bool async_op);
  void check_torn(const CallDesc& call, nb::handle stream, bool async_op) const;
  template <class Body>
  void in_turn(Signature call, Body body);
  template <class Body>
  void or_abort(Body body);

  const nb::object owner_, member_owner_;
  Member* const member_;
  const u32 rank_, size_;
  nb::object gpu_engine_, gpu_queue_owner_;
  GpuQueue* gpu_queue_ = nullptr;
  int device_ = -1;
};

// Makes the exception that is being handled a Python one.
nb::python_error current_error();

}  // namespace clique
