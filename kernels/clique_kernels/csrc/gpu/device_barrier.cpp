// Without spinning, streams wait at gates, which are words of the control block. Threads of one
// process may share a stream, where one that waited would block the other. So they meet on the host,
// and the first of them goes to the gates for all, ordered by events.
#include "gpu/device_barrier.h"

#include <cstddef>

namespace clique {

DeviceBarrier::DeviceBarrier(const GpuSetup& setup, const DeviceApi& api, Member& member, Waiter& waiter,
                             u32 ticket, u64 stream, bool captured)
    : comm(setup.comm), spins(setup.plan.spins[captured]), setup_(setup), api_(api), member_(member),
      waiter_(waiter), stream_(stream) {
  comm.ticket = ticket;
  if (spins) return;
  on_host_ = !captured && !std::ranges::all_of(setup.plan.groups, std::has_single_bit<u64>);
  for (u32 rank = 1; rank < comm.size; ++rank)
    if (u32(std::countr_zero(group_of(rank))) == rank) at_gates_ |= bit(rank);
}

void DeviceBarrier::enter() const {
  if (spins) return launch(setup_.meet, 0);
  const u64 group = group_of(comm.rank), followers = group & (group - 1);
  if (followers & bit(comm.rank)) return api_.record(setup_.events[comm.rank], stream_), meet_on_host();
  if (on_host_) meet_on_host();
  for_each_rank(followers, [&](u32 rank) { api_.wait(stream_, setup_.events[rank]); });
  const auto arrive = [&](u32 rank) { return block_of(rank) + offsetof(RankBlock, arrive); };
  for_each_rank(at_gates_ ? group : 0, [&](u32 rank) { api_.write_word(stream_, arrive(rank), comm.ticket); });
  if (comm.rank) return;
  for_each_rank(at_gates_, [&](u32 first) { api_.wait_for_any_bit(stream_, arrive(std::bit_width(group_of(first)) - 1)); });
  launch(setup_.admit, at_gates_);
}

void DeviceBarrier::leave() const {
  if (spins) return launch(setup_.meet, 0);
  const u64 group = group_of(comm.rank), followers = group & (group - 1);
  if (followers & bit(comm.rank)) return meet_on_host(), api_.wait(stream_, setup_.events[comm.rank]);
  if (comm.rank) {
    const u64 gate = block_of(comm.rank) + offsetof(RankBlock, release);
    api_.wait_for_any_bit(stream_, gate);
    api_.write_word(stream_, gate, 0);
  } else if (at_gates_) {
    launch(setup_.dismiss, at_gates_);
  }
  for_each_rank(followers, [&](u32 rank) { api_.record(setup_.events[rank], stream_); });
  if (on_host_) meet_on_host();
}

void DeviceBarrier::launch(u64 kernel, u64 at_gates) const {
  BarrierArguments<DeviceComm> arguments{comm, at_gates};
  api_.launch(kernel, 1, MEET_THREADS, &arguments, stream_);
}

u64 DeviceBarrier::block_of(u32 rank) const {
  return reinterpret_cast<u64>(comm.control) + sizeof(Header) + rank * sizeof(RankBlock);
}

}  // namespace clique
