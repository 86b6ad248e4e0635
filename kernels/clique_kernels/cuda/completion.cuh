// How a grid finds that all of it has finished, and tells the host.
#pragma once

#include "comm.cuh"

namespace clique {

// True, in all its threads, in the block that gets here last. That block has seen the others' writes.
__device__ inline bool last_block(const Comm& comm) {
  __syncthreads();
  if (gridDim.x == 1) return true;
  u32* const count = &comm.space(comm.rank).blocks_done;
  return __syncthreads_or(threadIdx.x == 0 && count_round(count, gridDim.x) == gridDim.x - 1);
}

// The same for blocks that publish no writes, and so need no fence. The last learns whether all were `sound`.
__device__ inline bool last_reader(const Comm& comm, bool& sound) {
  constexpr u32 kUnsound = 1 << 16;
  __shared__ u32 total;
  if (gridDim.x == 1) return true;
  __syncthreads();
  if (threadIdx.x == 0) {
    u32* const count = &comm.space(comm.rank).readers_done;
    const u32 own = sound ? 1 : 1 + kUnsound;
    total = atomicAdd(count, own) + own;
    if (total % kUnsound == gridDim.x) store_relaxed(count, 0u);
  }
  __syncthreads();
  sound = total < kUnsound;
  return total % kUnsound == gridDim.x;
}

// For the last block, as its last act. This takes the place of an event after the kernel, which
// would cost the host as much again as the launch, and whose waiters would keep their time slice.
__device__ inline void announce(const Comm& comm, u64 serial) {
  if (serial && threadIdx.x == 0) store_release(&comm.block(comm.rank).completed, serial);
}

// For every block, as its last act. A serial number of 0 says that nobody is listening.
__device__ inline void complete(const Comm& comm, u64 serial) {
  if (serial && last_block(comm)) announce(comm, serial);
}

}  // namespace clique
