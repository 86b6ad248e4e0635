// all_reduce_norm in one kernel. Each thread has one pack, and each row a cluster of blocks: a single
// multiprocessor takes over a microsecond to issue the instructions for 4,096 values.
#include "completion.cuh"
#include "inbox.cuh"
#include "norm.cuh"

namespace clique {

// Combines a value from each of a cluster's threads, once.
class ClusterTotal {
 public:
  // A __syncthreads and `meet_cluster` must follow.
  __device__ void prepare(u32 split) {
    if (threadIdx.x < kWarp) of_warps_[threadIdx.x] = threadIdx.x < blockDim.x / kWarp << split ? kNotYet : 0;
  }

  // No block ends before all have written to it.
  template <class Combine>
  __device__ u32 combine(u32 value, u32 thread, u32 split, Combine with) {
    const u32 lane = thread % kWarp;
    value = across_warp(value, with);
    if (lane >> split == 0) store_in_block(lane, &of_warps_[thread / kWarp], value);
    do value = load_relaxed(&of_warps_[lane]);
    while (__any_sync(kWholeWarp, value == kNotYet));
    return across_warp(value, with);
  }

 private:
  static constexpr u32 kNotYet = ~0u;  // a NaN that no operation makes
  u32 of_warps_[kWarp];
};

template <bool kAligned>
__device__ inline void push_row(const NormArguments<Comm>& call, ClusterTotal& squares, ClusterTotal& largest) {
  const NormRows& norm = call.norm;
  const u32 row = blockIdx.x >> call.split, thread = (blockIdx.x - (row << call.split)) * blockDim.x + threadIdx.x;
  const Place<kAligned> place(norm, row, thread);
  squares.prepare(call.split), largest.prepare(call.split);
  await_previous_kernel();
  const Push push(call.comm);
  Pack x = place.load(norm.source);
  push.send(x);
  Pack residual = place.load(norm.residual), weight = place.weight();
  push.end_epoch();
  if (call.split) meet_cluster();
  push.receive(x, [&] { x = place.load(norm.source), residual = place.load(norm.residual), weight = place.weight(); });

  residual = add(x, residual);
  place.store(norm.residual, residual);
  x = scaled(norm, residual, factor_of(norm, squares.combine(sum_of_squares(residual), thread, call.split, Sum{})), weight);
  place.store(norm.target, x);
  push.clear();
  if (norm.values) place.store_fp8(x, largest.combine(place.largest(x), thread, call.split, Largest{}));
}

__device__ __noinline__ void push_unaligned_row(const NormArguments<Comm>& call, ClusterTotal& squares, ClusterTotal& largest) {
  push_row<false>(call, squares, largest);
}

// After a failure it writes what it has, and the host marks the arrays as torn.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
push_norm(const __grid_constant__ NormArguments<Comm> call) {
  __shared__ ClusterTotal squares, largest;
  if (is_aligned(call.norm)) push_row<true>(call, squares, largest);
  else push_unaligned_row(call, squares, largest);
  complete(call.comm, call.serial);
}

}  // namespace clique
