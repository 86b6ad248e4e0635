// Plans a rank's collectives on the GPU, and queues their kernels. What it launches depends only on
// the call and on this rank's own arrays, so it waits for no peer. Python's `GpuEngine` owns it, and
// is called for set-up, for kernels that are not loaded yet, for new exports and for graphs.
#pragma once

#include "calls/call_desc.h"
#include "gpu/device_barrier.h"
#include "gpu/directory.h"
#include "gpu/inflight_ops.h"

namespace clique {

struct CollectiveKernels {
  u64 push, one_shot, two_shot, move;
};

struct GpuQueue {
  GpuQueue(nb::handle member, nb::handle inflight, nb::handle directory, nb::object exports, bool holds_arrays, bool has_threads,
           u64 own_process);

  // Before a call's first launch, with the GIL.
  void log(const Signature& call);
  void await_peers(const Signature& call);

  // Whether the GPU's queued work can only end after a peer's host has made another call.
  bool waits_for_a_peer() const;

  // Set while some thread of the process frees GPU memory: see `_gpu/frees.py`.
  static inline bool freeing = false;

  // Loading a kernel or freeing memory waits for the GPU, and holds up all the process's launches.
  // If peers may need a launch of another thread's before they make a call, a queued call could
  // then never end. So while the process has such threads, calls wait for their peers on the host.
  static inline std::atomic<int> reasons_to_wait = 0;

  // Set while this thread makes a call on tensors that torch frees in the order of its stream.
  static inline thread_local bool frees_are_ordered = false;

  const nb::object owners, exports;
  Member& member;
  InflightOps& inflight;
  Directory& directory;
  const DeviceApi& api = inflight.api;
  const bool holds_arrays;  // or else their allocator frees them in the order of the call's stream
  const bool has_threads;   // some process has several ranks, so that only holding will do
  const u64 own_process;    // its ranks, as a bit mask
  std::optional<GpuSetup> setup;
  std::map<std::pair<u8, u8>, CollectiveKernels> kernels;  // by type and op
  std::map<u8, std::pair<u64, u64>> norm_kernels;          // by type: with a push, and alone
  u64 calls = 0, captured_calls = 0, staged_calls = 0, symmetric_calls = 0, bytes = 0;
  u64 unswept_calls = 0, unswept_bytes = 0;
  u64 eager_calls = 0, eager_calls_end = 0;  // that are logged, and 1 + the number of the last
  u32 raised_in = 0;        // the sequence number of a call that raised while it was being queued
};

class GpuCall {
 public:
  // Raises if the call must be refused. The device must be selected for as long as this lasts.
  GpuCall(GpuQueue& queue, nb::handle engine, const CallDesc& call, u64 stream);

  // In the call's turn.
  void run(const Signature& signature);

  const bool captured;

 private:
  void prepare_norm();
  void queue_kernels();
  void hold_arrays();
  void note_overwritten();
  void run_local(Algorithm algorithm);
  void declare_arrays(u64 round_bytes);
  void run_direct(Algorithm algorithm, u64 bytes);
  void launch_moves(const DeviceBarrier& barrier, Algorithm algorithm, u64 start, u64 bytes, bool last);
  u64 locator(u32 side, u32 worker) const;
  void copy(u32 side, u64 start, u64 bytes, u64 staging) const;
  u64 take_serial(const DeviceBarrier& barrier);
  void commit(nb::handle graph);
  void sweep();

  GpuQueue& queue_;
  const nb::handle engine_;
  const CallDesc& call_;
  const u64 stream_;
  const u32 rank_, size_;
  const bool holds_arrays_ = queue_.holds_arrays && (queue_.has_threads || !queue_.frees_are_ordered);
  const Array* const own_[2];  // the source and the target, which are sides 0 and 1
  Axes axes_[2];               // of those that have strides
  const CollectiveKernels* kernels_ = nullptr;
  InflightOp op_;
  u64 serial_ = 0;  // with which a kernel may announce the call's end
  bool announced_ = false;
  bool is_followed_ = false;  // by a kernel of the call's that cannot announce
  BufferDesc buffers_[2];  // what peers work on: the arrays, or their staging
  bool staged_[2] = {};
};

}  // namespace clique
