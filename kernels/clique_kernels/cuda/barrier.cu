// Kernels of one block that go before and after the ones that move data.
#include "completion.cuh"
#include "peer_arrays.cuh"

namespace clique {

using BarrierCall = BarrierArguments<Comm>;

// Spins until every rank's stream has got here.
extern "C" __global__ void barrier_only(const __grid_constant__ BarrierCall call) {
  const Comm& comm = call.comm;
  const u32 epoch = next_barrier_epoch(comm);
  // A kernel before this one may have skipped its part, so peers must not be told that it is done.
  if (__syncthreads_or(comm.stopped())) return comm.abandon();
  // It may have written peers' memory, which over a link only a release orders before the flag.
  if (!comm.one_gpu) __threadfence_system();
  barrier(comm, Purpose::kBeforePeerWrites, epoch);
}

// The same, before a `move`, whose table it makes.
extern "C" __global__ void enter(const __grid_constant__ Moves call) {
  const Comm& comm = call.comm;
  ArrayTable& table = comm.space(comm.rank).tables[0];
  await_previous_kernel();
  const u32 epoch = next_barrier_epoch(comm), rank = threadIdx.x;
  if (rank <= comm.size) table.rows[rank].start = call.table.rows[rank].start;
  u64 arrays[2];
  const bool sound = __syncthreads_and(trade_locators(call, epoch, 0, true, arrays));
  if (sound) start_next_kernel();
  if (rank < comm.size) table.rows[rank].arrays[0] = arrays[0], table.rows[rank].arrays[1] = arrays[1];
  if (rank == 0) comm.space(comm.rank).barrier_epochs[0] = epoch;
  if (!sound) return comm.abandon(), withdraw(call, 0);
  if (rank == 0) comm.begin();
}

// In an all_to_all each taker has a table. The first has all the ranks' arrays so far.
__device__ inline void tabulate_exchange(const Comm& comm) {
  __shared__ u64 arrays[kMaxRanks][2];
  ArrayTable* const tables = comm.space(0).tables;
  if (threadIdx.x < 2 * comm.size) arrays[threadIdx.x / 2][threadIdx.x % 2] = tables->rows[threadIdx.x / 2].arrays[threadIdx.x % 2];
  __syncthreads();
  const auto start = [&](u32 rank, u32 side, u32 piece) {
    return piece ? load_relaxed(&comm.block(rank).piece_ends[side][piece - 1]) : 0;
  };
#pragma unroll 1
  for (u32 pair = threadIdx.x; pair < comm.size * comm.size; pair += blockDim.x) {
    const u32 giver = pair % comm.size, taker = pair / comm.size;
    const u64 from = start(giver, 0, taker), from_end = start(giver, 0, taker + 1);
    const u64 to = start(taker, 1, giver), to_end = start(taker, 1, giver + 1);
    ArrayTable::Row* const row = &tables[taker].rows[giver];
    row->arrays[0] = arrays[giver][0] + from, row->arrays[1] = arrays[taker][1];
    row->start = to, row[1].start = to_end;
    if (from_end - from != to_end - to && !comm.halted()) refuse_lengths(comm, giver, taker, from_end - from, to_end - to);
  }
}

// Runs on the rank that works for all, once the others are through their gates or events, and makes
// the tables for `move`. A failure forces the gates, so being through does not mean that they came.
extern "C" __global__ void gate_check(const __grid_constant__ Moves call) {
  const Comm& comm = call.comm;
  const u32 rank = threadIdx.x;
  u32 tag = comm.tag;
  u64 found[2] = {call.table.rows[0].arrays[0], call.table.rows[0].arrays[1]};
  if (rank && rank < comm.size) {
    if (call.at_gates) tag = load_relaxed(&comm.block(rank).arrive.passed);
    if (call.work.pieces.count)
      for (u32 side = 0; side < 2; ++side) found[side] = load_relaxed(&comm.block(rank).arrays[side]);
  }
  if (tag != comm.tag) {
    for (const u64 start = now_ns(); !comm.halted() && now_ns() - start < kHostsHeadStartNs;) {}
    if (!comm.halted()) comm.mismatch(rank, tag);
  }
  const u64 looked_ns = now_ns();
  // Once the gates are forced, what was read above may be of later calls.
  if (__syncthreads_or(rank == 0 && comm.halted()) || __syncthreads_or(comm.stopped())) return comm.abandon();
  if (rank <= comm.size && call.work.pieces.count) {
    ArrayTable::Row& row = comm.space(0).tables->rows[rank];
    for (u32 side = 0; side < 2 && rank < comm.size; ++side) row.arrays[side] = resolve(call, rank, 0, found[side]) & ~kIsAddress;
    row.start = call.table.rows[rank].start;
  }
  __syncthreads();
  start_next_kernel();
  if (call.work.exchanges) tabulate_exchange(comm), __syncthreads();
  if (rank) return;
  comm.stopped() ? comm.abandon() : comm.begin();
  store_relaxed(&comm.space(0).looked_ns, looked_ns);
}

// Shuts the arrival gates for the next round, and only then lets the waiting streams go.
extern "C" __global__ void gate_release(const __grid_constant__ BarrierCall call) {
  const Comm& comm = call.comm;
  const u32 rank = threadIdx.x;
  if (rank < comm.size) store_relaxed(&comm.block(rank).arrive.passed, 0u);
  if (rank == 0) store_relaxed(&comm.control->rounds, now_ns());
  __syncthreads();
  if (rank < comm.size && call.peers >> rank & 1)
    store_release(&comm.block(rank).release.passed, 1);
  // A failure forces the gates, so peers may have gone on before the work was done.
  if (rank == blockDim.x - 1 && !comm.halted())
    store_relaxed(&comm.space(comm.rank).completed, comm.seq);
  complete(comm, call.serial);
}

}  // namespace clique
