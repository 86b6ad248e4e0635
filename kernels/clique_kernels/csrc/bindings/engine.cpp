#include "bindings/engine.h"

#include <nanobind/stl/shared_ptr.h>

#include <system_error>

#include "calls/norm.h"
#include "core/torn.h"

namespace clique {
namespace {

u8* data(const Array* array) { return reinterpret_cast<u8*>(array ? array->address : 0); }
nb::object keeper(const Array* array) { return array ? nb::borrow(array->keeper()) : nb::none(); }

void normalize(const Norm* norm) {
  if (!norm) return;
  LazyGilRelease gil;
  if (norm->operands[Norm::kTarget].bytes > kLongWorkBytes) gil.before_blocking();
  norm->run_on_host();
}

}  // namespace

Engine::Engine(nb::object owner, u32 rank, u32 size, nb::object member)
    : owner_(owner), member_owner_(member), member_(nb::cast<Member*>(member)), rank_(rank), size_(size) {}

nb::object Engine::submit(const Traits& traits, const Arguments& given) {
  try {
    return check_and_run(traits, given);
  } catch (const Halted&) {
  } catch (const nb::python_error& error) {
    if (!error.matches(halted_type)) throw;
  }
  const nb::object failure = owner_.attr("failure")();
  PyErr_SetObject(failure.type().ptr(), failure.ptr());
  throw nb::python_error();
}

nb::object Engine::check_and_run(const Traits& traits, const Arguments& given) {
  if (!member_ || member_->block.halted()) owner_.attr("check")();
  if (traits.collective == Collective::GROW) return member_ ? nb::bool_(has_newcomers()) : owner_.attr("has_newcomers")();
  CallDesc call(traits, rank_, size_, given);
  const int async_op = PyObject_IsTrue(given[kAsyncOp].ptr());
  if (async_op < 0) throw nb::python_error();
  if (is_pythons(call, given, async_op))
    return owner_.attr(call.is_message() ? "transfer" : "submit")(call.to_python(), given[kStream], bool(async_op));
  if (TornArrays::any()) check_torn(call, given[kStream], async_op);
  if (call.on_gpu()) return queue_on_gpu(call, given[kStream], async_op);
  if (async_op)
    return owner_.attr("enqueue")(nb::cast(new HostCall(member_owner_, call), nb::rv_policy::take_ownership), call.result);
  run_on_host(call);
  return nb::borrow(call.result);
}

bool Engine::has_newcomers() {
  Signature grow{};
  grow.collective = Collective::GROW;
  bool any = false;
  in_turn(grow, [&](const Signature&) { any = member_->any_sees_newcomers(); });
  return any;
}

// Python keeps queued host messages going, packs strided host arrays and queues the codec's kernels.
bool Engine::is_pythons(const CallDesc& call, const Arguments& given, bool async_op) const {
  if (!member_) return true;
  if (call.on_gpu()) return call.signature.codec;
  return (async_op && call.is_message()) || !call.all_packed() || !given[kStream].is_none();
}

void Engine::run_on_host(const CallDesc& call) {
  if (call.is_message())
    return or_abort([&] { member_->transfer({call.signature, data(call.any_array()), call.any_array()->bytes()}); });
  in_turn(call.signature, [&](const Signature&) {
    member_->run({data(call.source), data(call.target), call.sends, call.receives});
    normalize(call.norm.get());
  });
}

nb::object Engine::queue_on_gpu(CallDesc& call, nb::handle given_stream, bool async_op) {
  if (call.device != device_) {
    gpu_engine_ = owner_.attr("gpu_on")(call.device);  // it refuses a second device
    gpu_queue_owner_ = gpu_engine_.attr("queue");
    gpu_queue_ = nb::cast<GpuQueue*>(gpu_queue_owner_), device_ = call.device;
  }
  const Array* const array = call.any_array();
  const nb::object find_stream = array ? array->stream_finder() : glue("default_stream");
  const u64 stream = nb::cast<u64>(given_stream.is_none() ? find_stream(device_) : glue("stream_handle")(given_stream));
  if (call.is_message()) return queue_message(call, stream, find_stream, async_op);
  {
    const Selection selection(gpu_queue_->api);
    GpuCall queued(*gpu_queue_, gpu_engine_, call, stream);
    call.signature.captured = queued.captured;
    in_turn(call.signature, [&](const Signature& signature) { queued.run(signature); });
  }
  if (!async_op) return nb::borrow(call.result);
  return owner_.attr("work_after")(stream, find_stream, call.result);
}

nb::object Engine::queue_message(const CallDesc& call, u64 stream, nb::handle find_stream, bool async_op) {
  const Selection selection(gpu_queue_->api);
  if (!p2p_queue_) {
    gpu_p2p_ = gpu_engine_.attr("start_p2p")();
    p2p_queue_owner_ = gpu_p2p_.attr("queue");
    p2p_queue_ = nb::cast<P2pQueue*>(p2p_queue_owner_);
  }
  if (!call.all_packed()) glue("axes")(call.any_array()->view());  // it refuses too many
  p2p_queue_->check_room();
  ++member_->messages, ++submitted.count;
  P2pQueue::Op op;
  or_abort([&] { op = p2p_queue_->post(gpu_p2p_, call, stream, !async_op); });
  if (!async_op) return nb::borrow(call.result);
  return owner_.attr("message_work")(gpu_p2p_, op, op->signature.captured ? nb::cast(stream) : nb::none(), find_stream, call.result);
}

void Engine::check_torn(const CallDesc& call, nb::handle stream, bool async_op) const {
  if (call.norm) return void(owner_.attr("check_call")(call.to_python(), stream, async_op));
  for (const Array* array : {call.source, async_op ? call.target : nullptr})
    if (array && (!array->packed || !TornArrays::find(array->address, array->address + array->bytes()).empty()))
      return void(owner_.attr("check_call")(call.to_python(), stream, async_op));
}

// Gives the call the next number, and runs `body` with its finished signature.
template <class Body>
void Engine::in_turn(Signature call, Body body) {
  call.call = member_->sequencer.take();
  struct Finish {
    OpSequencer& sequencer;
    u64 call;
    ~Finish() { sequencer.finish(call); }
  } finish{member_->sequencer, call.call};
  or_abort([&] { member_->begin(call), body(call); });
}

// After a call that is half made, no later one could be paired.
template <class Body>
void Engine::or_abort(Body body) {
  try {
    body();
  } catch (const std::exception&) {
    const nb::python_error error = current_error();
    owner_.attr("give_up")(error.value());
    throw error;
  }
}

HostCall::HostCall(nb::object member, const CallDesc& call)
    : member_owner_(member), source_keeper_(keeper(call.source)), target_keeper_(keeper(call.target)),
      member_(nb::cast<Member&>(member)), signature_(call.signature),
      sends_(member_.block.size, [&](u32 rank) { return call.sends.bytes(rank); }),
      receives_(member_.block.size, [&](u32 rank) { return call.receives.bytes(rank); }),
      arrays_{data(call.source), data(call.target), sends_, receives_}, norm_(call.norm) {}

void HostCall::run(u64 number) {
  signature_.call = number;
  member_.begin(signature_);
  member_.run(arrays_);
  normalize(norm_.get());
}

u64 JobQueue::push(nb::object job) {
  pushed += !job.is_none();
  jobs_.push_back(std::move(job));
  wake(server_bell_);
  return pushed;
}

namespace {

constexpr u64 kShortJobNs = 50'000;  // yielding for that long spares a second wake-up
constexpr u64 kEagerJobNs = 2'000'000;

template <class Done>
void yield_until(u64 longest_ns, Done done) {
  for (const u64 start = now_ns(); !done() && now_ns() - start < longest_ns;) sched_yield();
}

}  // namespace

void JobQueue::serve() {
  constexpr u64 kIdleNapNs = 999'999'999;
  for (;;) {
    if (jobs_.empty()) {
      store_release(server_bell_, 1);
      without_gil([&, eager = is_eager] {
        announce();
        if (eager) {
          yield_until(kYieldNs, [&] { return !load_acquire(server_bell_); });
          // Asking for the GIL before the pusher has let go of it would be a sleep too.
          yield_until(kShortJobNs, [&] { return load_acquire(awaited_) > announced_; });
        }
        while (load_acquire(server_bell_)) futex_wait(server_bell_, 1, kIdleNapNs);
      });
    }
    announce();
    nb::object job = std::move(jobs_.front());
    jobs_.pop_front();
    if (job.is_none()) return;
    try {
      job();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(job);
    }
    or_sleep_at_exit([&] { Py_DECREF(job.release().ptr()); });
    ++finished;
  }
}

bool JobQueue::wait(u64 count, double seconds) {
  if (finished >= count) return true;
  const bool is_new = load_acquire(awaited_) < count;
  const u64 yielding_ns = is_eager && is_new ? kEagerJobNs : kShortJobNs;
  LazyGilRelease gil;
  gil.before_blocking();
  if (is_new) store_release(awaited_, count);
  const auto done = [&] { return load_acquire(announced_) >= count; };
  for (const u64 start = awake_ns(); !done();) {
    const u64 waited_ns = awake_ns() - start;
    if (waited_ns >= seconds * 1e9) return false;
    if (waited_ns < yielding_ns) {
      sched_yield();
      continue;
    }
    store_release(waiters_bell_, 1);
    fence();
    if (!done()) futex_wait(waiters_bell_, 1, 4 * kNapNs);
    if (!done()) gil.check_interrupt();
  }
  return true;
}

nb::python_error current_error() {
  try {
    throw;
  } catch (const nb::python_error& error) {
    return error;
  } catch (const Halted&) {
    PyErr_SetNone(halted_type);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return {};
}

}  // namespace clique
