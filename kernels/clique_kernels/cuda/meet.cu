// Kernels of one block that go before and after the ones that move data.
#include "peer_arrays.cuh"

namespace clique {

using Attendance = BarrierArguments<Meeting>;

// Spins until every rank's stream has got here.
extern "C" __global__ void meet(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  const u32 epoch = next_barrier_epoch(meeting);
  // A kernel before this one may have skipped its part, so peers must not be told that it is done.
  if (__syncthreads_or(meeting.stopped())) return meeting.abandon();
  // It may have written peers' memory, which over a link only a release orders before the flag.
  if (!meeting.one_gpu) __threadfence_system();
  barrier<Purpose::kBeforePeerWrites>(meeting, epoch);
}

// The same, before a `move`, whose table it makes.
extern "C" __global__ void enter(const __grid_constant__ Moves call) {
  const Meeting& meeting = call.meeting;
  ArrayTable& table = meeting.space(meeting.rank).tables[0];
  await_previous_kernel();
  const u32 epoch = next_barrier_epoch(meeting), rank = threadIdx.x;
  if (rank <= meeting.size) table.rows[rank].start = call.table.rows[rank].start;
  u64 arrays[2];
  const bool sound = __syncthreads_and(trade_locators(call, epoch, 0, true, arrays));
  if (sound) start_next_kernel();
  if (rank < meeting.size) table.rows[rank].arrays[0] = arrays[0], table.rows[rank].arrays[1] = arrays[1];
  if (rank == 0) meeting.space(meeting.rank).barrier_epochs[0] = epoch;
  if (!sound) return meeting.abandon(), withdraw(call, 0);
  if (rank == 0) meeting.begin();
}

// In an all_to_all each taker has a table. The first has all the ranks' arrays so far.
__device__ inline void tabulate_exchange(const Meeting& meeting) {
  __shared__ u64 arrays[kMaxRanks][2];
  ArrayTable* const tables = meeting.space(0).tables;
  if (threadIdx.x < 2 * meeting.size) arrays[threadIdx.x / 2][threadIdx.x % 2] = tables->rows[threadIdx.x / 2].arrays[threadIdx.x % 2];
  __syncthreads();
  const auto start = [&](u32 rank, u32 side, u32 piece) {
    return piece ? load_relaxed(&meeting.block(rank).piece_ends[side][piece - 1]) : 0;
  };
#pragma unroll 1
  for (u32 pair = threadIdx.x; pair < meeting.size * meeting.size; pair += blockDim.x) {
    const u32 giver = pair % meeting.size, taker = pair / meeting.size;
    const u64 from = start(giver, 0, taker), from_end = start(giver, 0, taker + 1);
    const u64 to = start(taker, 1, giver), to_end = start(taker, 1, giver + 1);
    ArrayTable::Row* const row = &tables[taker].rows[giver];
    row->arrays[0] = arrays[giver][0] + from, row->arrays[1] = arrays[taker][1];
    row->start = to, row[1].start = to_end;
    if (from_end - from != to_end - to && !meeting.halted()) refuse_lengths(meeting, giver, taker, from_end - from, to_end - to);
  }
}

// Runs on the rank that works for all, once the others are through their gates or events, and makes
// the tables for `move`. A failure forces the gates, so being through does not mean that they came.
extern "C" __global__ void admit(const __grid_constant__ Moves call) {
  const Meeting& meeting = call.meeting;
  const u32 rank = threadIdx.x;
  u32 tag = meeting.tag;
  u64 found[2] = {call.table.rows[0].arrays[0], call.table.rows[0].arrays[1]};
  if (rank && rank < meeting.size) {
    if (call.at_gates) tag = load_relaxed(&meeting.block(rank).arrive.passed);
    if (call.work.pieces.count)
      for (u32 side = 0; side < 2; ++side) found[side] = load_relaxed(&meeting.block(rank).arrays[side]);
  }
  if (tag != meeting.tag) {
    for (const u64 start = now_ns(); !meeting.halted() && now_ns() - start < kHostsHeadStartNs;) {}
    if (!meeting.halted()) meeting.mismatch(rank, tag);
  }
  const u64 looked_ns = now_ns();
  // Once the gates are forced, what was read above may be of later calls.
  if (__syncthreads_or(rank == 0 && meeting.halted()) || __syncthreads_or(meeting.stopped())) return meeting.abandon();
  if (rank <= meeting.size && call.work.pieces.count) {
    ArrayTable::Row& row = meeting.space(0).tables->rows[rank];
    for (u32 side = 0; side < 2 && rank < meeting.size; ++side) row.arrays[side] = resolve(call, rank, 0, found[side]) & ~kIsAddress;
    row.start = call.table.rows[rank].start;
  }
  __syncthreads();
  start_next_kernel();
  if (call.work.exchanges) tabulate_exchange(meeting), __syncthreads();
  if (rank) return;
  meeting.stopped() ? meeting.abandon() : meeting.begin();
  store_relaxed(&meeting.space(0).looked_ns, looked_ns);
}

// Shuts the arrival gates for the next round, and only then lets the waiting streams go.
extern "C" __global__ void dismiss(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  const u32 rank = threadIdx.x;
  if (rank < meeting.size) store_relaxed(&meeting.block(rank).arrive.passed, 0u);
  if (rank == 0) store_relaxed(&meeting.control->rounds, now_ns());
  __syncthreads();
  if (rank < meeting.size && call.peers >> rank & 1)
    store_release(&meeting.block(rank).release.passed, 1);
  // A failure forces the gates, so peers may have gone on before the work was done.
  if (rank == blockDim.x - 1 && !meeting.halted())
    store_relaxed(&meeting.space(meeting.rank).completed, meeting.ticket);
}

// Runs on a receiver that is through its lane's gate, and shuts the gate. In replays of different
// graphs, the sender has opened it for another message.
extern "C" __global__ void accept(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  if (threadIdx.x) return;
  const u32 sender = __ffsll(call.peers) - 1;
  u32* const gate = &meeting.block(meeting.rank).lanes[sender].ready.passed;
  const u32 tag = load_relaxed(gate);
  if (tag != meeting.tag && !meeting.halted()) meeting.mismatch(sender, tag);
  store_relaxed(gate, 0u);
}

}  // namespace clique
