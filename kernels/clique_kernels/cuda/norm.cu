// all_reduce_norm: in one kernel with a push, or as a kernel that follows any other all-reduce.
#include "completion.cuh"
#include "inbox.cuh"
#include "norm.cuh"

namespace clique {

// What a block does with several rows, with long ones or with unaligned ones.
__device__ __noinline__ void push_rows(const NormArguments<Comm>& call) {
  const NormRows& norm = call.norm;
  RowNorm<false> row_norm(norm);
  const Push push(call.comm);
  u32 slot = threadIdx.x;
#pragma unroll 1
  for (u32 row = blockIdx.x; row < norm.rows; row += gridDim.x)
#pragma unroll 1
    for (u32 pass = 0; pass < row_norm.passes; ++pass, slot += blockDim.x) push.send(slot, row_norm.load(norm.source, row, pass));
  push.end_epoch();
  slot = threadIdx.x;
#pragma unroll 1
  for (u32 row = blockIdx.x; row < norm.rows; row += gridDim.x)
    row_norm.run(row, [&](u32 pass) {
      const auto load = [&] { return row_norm.load(norm.source, row, pass); };
      Pack x = load();
      push.receive(slot, x, load);
      slot += blockDim.x;
      return x;
    });
}

// And with one or two plain ones.
__device__ inline void push_plain_rows(const NormArguments<Comm>& call, bool has_two) {
  RowNorm<true> row_norm(call.norm);
  const Push push(call.comm);
  const auto load = [&](u32 turn) { return row_norm.load(call.norm.source, blockIdx.x + turn * gridDim.x, 0); };
  Pack x = load(0);
  if (has_two) push.send(blockDim.x + threadIdx.x, load(1)), row_norm.prefetch_row(blockIdx.x + gridDim.x);
  push.send(threadIdx.x, x);
  row_norm.prefetch_row(blockIdx.x);
  push.end_epoch();
  const auto finish = [&](u32 turn) {
    push.receive(turn * blockDim.x + threadIdx.x, x, [&] { return load(turn); });
    if (turn == has_two) start_next_kernel();
    row_norm.run(blockIdx.x + turn * gridDim.x, [&](u32) { return x; });
  };
  finish(0);
  if (has_two) x = load(1), finish(1);
}

template <bool kPlain>
__device__ inline void own_rows(const NormRows& call) {
  RowNorm<kPlain> row_norm(call);
  await_previous_kernel();
  start_next_kernel();
#pragma unroll 1
  for (u64 row = blockIdx.x; row < call.rows; row += gridDim.x)
    row_norm.run(row, [&](u32 pass) { return row_norm.load(call.source, row, pass); });
}

// After a failure these write what they have, and the host marks the arrays as torn.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
push_norm(const __grid_constant__ NormArguments<Comm> call) {
  const u32 rows = call.norm.rows - blockIdx.x;
  const bool plain = is_plain(call.norm) && rows <= 2 * gridDim.x;
  await_previous_kernel();
  if (plain) push_plain_rows(call, rows > gridDim.x);
  else push_rows(call);
  complete(call.comm, call.serial);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
norm_rows(const __grid_constant__ NormRows call) {
  is_plain(call) ? own_rows<true>(call) : own_rows<false>(call);
}

}  // namespace clique
