// Without spinning, streams wait at gates, which are words of the control block. Threads of one
// process may share a stream, where one that waited would block the other. So they meet on the host,
// and the first of them goes to the gates for all, ordered by events.
#include "gpu/device_barrier.h"

#include <cstddef>

namespace clique {

DeviceBarrier::DeviceBarrier(const GpuSetup& setup, const DeviceApi& api, Member& member, Waiter& waiter,
                             const Signature& call, u64 stream)
    : comm(setup.comm), spins(setup.plan.spins[call.captured]), setup_(setup), api_(api), member_(member),
      waiter_(waiter), stream_(stream) {
  comm.seq = seq_of(call.call), comm.tag = tag_of(call);
  if (spins) return;
  on_host_ = !call.captured && !std::ranges::all_of(setup.plan.groups, std::has_single_bit<u64>);
  for (u32 rank = 1; rank < comm.size; ++rank)
    if (u32(std::countr_zero(group_of(rank))) == rank) at_gates_ |= bit(rank);
}

void DeviceBarrier::enter() const {
  if (spins) return launch(setup_.barrier, 0);
  Operations operations;
  Moves none(comm);
  arrive(operations, none);
}

// A rank that launches no kernel has its stream write what rank 0 needs, which a replay does too.
void DeviceBarrier::enter(Moves& moves, const CallDesc& call) const {
  moves.is_met = true;
  if (spins) return api_.launch(setup_.enter, 1, BARRIER_THREADS, &moves, stream_, setup_.launches_early);
  Operations operations;
  const auto write = [&](u64 offset, u32 index, u64 value) {
    operations.push_back({WordOperation::kWrite64, block_of(comm.rank) + offset + index * sizeof(u64), value});
  };
  for (u32 side : {0, 1}) {
    if (comm.rank) write(offsetof(RankBlock, arrays), side, moves.table.rows[0].arrays[side]);
    for (u32 piece = 0; moves.work.exchanges && piece < comm.size; ++piece)
      write(offsetof(RankBlock, piece_ends), side * kMaxRanks + piece, (side ? call.receives : call.sends).start(piece + 1));
  }
  arrive(operations, moves);
}

void DeviceBarrier::arrive(Operations& operations, Moves& moves) const {
  const u64 group = group_of(comm.rank), followers = group & (group - 1);
  if (followers & bit(comm.rank)) {
    api_.queue(operations, stream_), api_.record(setup_.events[comm.rank], stream_);
    return meet_on_host();
  }
  if (on_host_) meet_on_host();
  for_each_rank(followers, [&](u32 rank) { api_.wait(stream_, setup_.events[rank]); });
  const auto gate = [&](u32 rank) { return block_of(rank) + offsetof(RankBlock, arrive); };
  for_each_rank(at_gates_ ? group : 0, [&](u32 rank) { operations.push_back({WordOperation::kWrite32, gate(rank), comm.tag}); });
  for_each_rank(comm.rank ? 0 : at_gates_, [&](u32 first) {
    operations.push_back(api_.any_bit_of(gate(std::bit_width(group_of(first)) - 1)));
  });
  api_.queue(operations, stream_);
  moves.at_gates = at_gates_;
  if (!comm.rank) api_.launch(setup_.gate_check, 1, BARRIER_THREADS, &moves, stream_);
}

void DeviceBarrier::leave(u64 serial) const {
  if (spins) return launch(setup_.barrier, 0);
  const u64 group = group_of(comm.rank), followers = group & (group - 1);
  if (followers & bit(comm.rank)) return meet_on_host(), api_.wait(stream_, setup_.events[comm.rank]);
  if (comm.rank) {
    const u64 gate = block_of(comm.rank) + offsetof(RankBlock, release);
    const WordOperation operations[] = {api_.any_bit_of(gate), {WordOperation::kWrite32, gate, 0},
                                        {WordOperation::kWrite64, block_of(comm.rank) + offsetof(RankBlock, completed), serial}};
    api_.queue(std::span(operations).first(serial ? 3 : 2), stream_);
  } else if (at_gates_) {
    launch(setup_.gate_release, at_gates_, serial);
  }
  for_each_rank(followers, [&](u32 rank) { api_.record(setup_.events[rank], stream_); });
  if (on_host_) meet_on_host();
}

void DeviceBarrier::launch(u64 kernel, u64 peers, u64 serial) const {
  BarrierArguments<DeviceComm> arguments{comm, peers, serial};
  api_.launch(kernel, 1, BARRIER_THREADS, &arguments, stream_);
}

u64 DeviceBarrier::block_of(u32 rank) const {
  return reinterpret_cast<u64>(comm.control) + sizeof(Header) + rank * sizeof(RankBlock);
}

}  // namespace clique
