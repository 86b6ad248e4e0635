// The ways in which ranks' streams meet before and after the kernels that move data. When `enter`
// has run, every rank's arrays are ready. When `leave` has, no peer uses them any more.
#pragma once

#include "calls/call_desc.h"
#include "core/call_log.h"
#include "gpu/device_api.h"
#include "gpu/kernel_arguments.h"
#include "shm/member.h"

namespace clique {

// What the ranks settle in their first GPU collective.
struct GpuSetup {
  GpuPlan plan;
  DeviceComm comm;  // of no call
  u64 answers;      // the device's address for the `IpcTables`
  u64 staging, staging_bytes;  // in this rank's workspace
  u64 round_bytes;    // a call that keeps its rows goes in rounds of at most this
  bool through_host;  // peers reach none of this rank's arrays
  bool announces;     // a kernel may say when it is done, since streams can wait for a word
  bool launches_early;  // with dependent launch
  std::vector<u64> events;  // one of each rank's
  u64 barrier, enter, gate_check, gate_release, strided;  // kernels
};

// Of the member's current call. It needs no GIL.
class DeviceBarrier {
 public:
  DeviceBarrier(const GpuSetup& setup, const DeviceApi& api, Member& member, Waiter& waiter,
                const Signature& call, u64 stream);

  // Before kernels that touch no peer's arrays, or before a `move` with these arguments.
  void enter() const;
  void enter(Moves& moves, const CallDesc& call) const;
  // With a serial number, it announces the call's end: see `cuda/completion.cuh`.
  void leave(u64 serial) const;
  bool can_announce() const { return spins || (at_gates_ && !on_host_); }

  DeviceComm comm;
  const bool spins;  // one block of each rank's does. Otherwise rank 0 works for all

 private:
  using Operations = std::vector<WordOperation>;

  void arrive(Operations& operations, Moves& moves) const;
  void launch(u64 kernel, u64 peers, u64 serial = 0) const;
  void meet_on_host() const { member_.step({}, waiter_); }
  u64 group_of(u32 rank) const { return on_host_ ? setup_.plan.groups[rank] : bit(rank); }
  u64 block_of(u32 rank) const;

  const GpuSetup& setup_;
  const DeviceApi& api_;
  Member& member_;
  Waiter& waiter_;
  const u64 stream_;
  bool on_host_ = false;
  u64 at_gates_ = 0;  // the first rank of each group but rank 0's
};

}  // namespace clique
