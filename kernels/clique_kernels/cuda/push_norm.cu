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

using NormCall = NormArguments<Comm>;

__shared__ ClusterTotal squares, largest;

__device__ inline u32 thread_in_row(const NormCall& call) { return (blockIdx.x & (1 << call.split) - 1) * blockDim.x + threadIdx.x; }

template <bool kAligned>
__device__ inline Place<kAligned> own_place(const NormCall& call) { return {call.norm, blockIdx.x >> call.split, thread_in_row(call)}; }

template <bool kAligned>
__device__ inline void finish_row(const NormCall& call, const Push& push, Pack sum, Pack residual, Pack weight) {
  const NormRows& norm = call.norm;
  const Place<kAligned> place = own_place<kAligned>(call);
  residual = add(sum, residual);
  place.store(norm.residual, residual);
  const float factor = factor_of(norm, squares.combine(sum_of_squares(residual), thread_in_row(call), call.split, Sum{}));
  const Pack result = scaled(norm, residual, factor, weight);
  place.store(norm.target, result);
  push.clear();
  if (norm.values) place.store_fp8(result, largest.combine(place.largest(result), thread_in_row(call), call.split, Largest{}));
}

// For unaligned arrays and late peers. It starts afresh, so that the usual case keeps its registers.
__device__ __noinline__ void receive_and_finish_row(const NormCall& call, Push push) {
  const Place<false> place = own_place<false>(call);
  Pack x = place.load(call.norm.source);
  push.receive(x, [&] { x = place.load(call.norm.source); });
  finish_row<false>(call, push, x, place.load(call.norm.residual), place.weight());
}

// After a failure it writes what it has, and the host marks the arrays as torn.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
push_norm(const __grid_constant__ NormCall call) {
  const NormRows& norm = call.norm;
  const bool aligned = is_aligned(norm);
  const Place<true> place = own_place<true>(call);
  squares.prepare(call.split), largest.prepare(call.split);
  await_previous_kernel();
  const Push push(call.comm);
  Pack x = aligned ? place.load(norm.source) : own_place<false>(call).load(norm.source), residual, weight;
  push.send(x);
  if (aligned) residual = place.load(norm.residual), weight = place.weight();
  push.end_epoch();
  if (call.split) meet_cluster();
  if (aligned && push.try_receive(x)) finish_row<true>(call, push, x, residual, weight);
  else receive_and_finish_row(call, push);
  complete(call.comm, call.serial);
}

}  // namespace clique
