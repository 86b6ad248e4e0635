// Plans a rank's collectives on the GPU, and queues their kernels. Python's `GpuEngine` owns it, and
// is called for set-up, for kernels that are not loaded yet, for new IPC handles and for graphs.
#pragma once

#include "calls/call_desc.h"
#include "gpu/device_barrier.h"
#include "gpu/directory.h"
#include "gpu/inflight_ops.h"
#include "gpu/transfers.h"

namespace clique {

// What GPU work knows of its call's number. Never 0, which is an empty flag.
inline u32 ticket_of(u64 call) { return static_cast<u32>(call) | 1u << 31; }

struct CollectiveKernels {
  u64 push, one_shot, two_shot, move;
};

struct GpuQueue {
  GpuQueue(nb::handle member, nb::handle flights, nb::handle directory, nb::object handles);

  const nb::object owners, handles;
  Member& member;
  InflightOps& flights;
  Directory& directory;
  const DeviceApi& api = flights.api;
  std::optional<GpuSetup> setup;
  std::map<std::pair<u8, u8>, CollectiveKernels> kernels;  // by type and op
  Schedule schedule;  // of the call whose turn it is
  u64 calls = 0, captured_calls = 0, staged_calls = 0, symmetric_calls = 0, bytes = 0;
  u64 unswept_calls = 0, unswept_bytes = 0;
  u32 raised_in = 0;  // the ticket of a call that raised while it was being queued
};

class GpuCall {
 public:
  // Raises if the call must be refused. The device must be selected for as long as this lasts.
  GpuCall(GpuQueue& queue, nb::handle engine, const CallDesc& call, u64 stream);

  // In the call's turn.
  void run(const Signature& signature);

  const bool captured;

 private:
  void queue_kernels();
  void run_local(Algorithm algorithm);
  void find_arrays(bool works);
  void run_direct(Algorithm algorithm);
  void launch_moves(const DeviceBarrier& barrier, Algorithm algorithm, u64 start, u64 width, bool last);
  void copy(u32 side, u64 start, u64 bytes, u64 staging) const;
  u64 target_staging() const;
  u64 locate(const Ends& ends, u32 rank, u32 side, u64 start, u64 width) const;
  u64 take_serial(const DeviceBarrier& barrier);
  void commit(nb::handle graph);
  void sweep();

  GpuQueue& queue_;
  const nb::handle engine_;
  const CallDesc& call_;
  const u64 stream_;
  const u32 rank_, size_;
  const Array* const own_[2];  // the source and the target, which are sides 0 and 1
  Axes axes_[2];               // of those that have strides
  const CollectiveKernels* kernels_ = nullptr;
  InflightOp flight_;
  u64 serial_ = 0;  // with which a kernel may announce the call's end
  bool announced_ = false;
  u64 arrays_[kMaxRanks][2];  // this rank's addresses for everybody's, or 0 for one that is staged
};

}  // namespace clique
