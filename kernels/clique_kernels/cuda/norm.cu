// The norm of rows that some other kernel has all-reduced. A block takes a row at a time, in passes
// of NORM_PACKS packs for each thread. A row of several passes needs a power of two of threads.
#include "norm.cuh"

namespace clique {

class BlockTotal {
 public:
  // `values` are a warp's neighbouring runs of packs.
  template <class Combine>
  __device__ u32 combine(u32 (&values)[NORM_PACKS], Combine with) {
    static_assert(NORM_PACKS == 2);
    __shared__ u32 of_warps[2][kWarp];  // in turn, so that one barrier is enough
    const u32 lane = threadIdx.x % kWarp;
    // Even lanes take the first run and odd ones the second, so both go through one tree.
    u32 value = with(lane % 2 ? values[1] : values[0], __shfl_xor_sync(kWholeWarp, lane % 2 ? values[0] : values[1], 1));
#pragma unroll
    for (u32 step = 2; step < kWarp; step *= 2) value = with(value, __shfl_xor_sync(kWholeWarp, value, step));
    if (lane < NORM_PACKS) of_warps[turn_][threadIdx.x / kWarp * NORM_PACKS + lane] = value;
    __syncthreads();
    value = lane < blockDim.x / kWarp * NORM_PACKS ? of_warps[turn_][lane] : 0;
    turn_ ^= 1;
    return across_warp(value, with);
  }

 private:
  u32 turn_ = 0;
};

// Lane l of `levels` has the sum of 2^l earlier passes, if that is a bit of `pass`. After the last
// pass, the result is the row's.
__device__ inline u32 add_pass(u32 pass, bool is_last, u32 sum, u32& levels) {
  u32 level = 0;
  for (; is_last ? pass >> level : pass >> level & 1; ++level)
    if (pass >> level & 1) sum = Sum{}(sum, __shfl_sync(kWholeWarp, levels, level));
  if (threadIdx.x % kWarp == level) levels = sum;
  return sum;
}

// Each loop over the passes starts with the one that is still in registers.
template <bool kPlain>
__device__ inline void normalize(const NormRows& norm, u64 row, BlockTotal& total) {
  const u32 passes = kPlain ? 1 : (norm.hidden - 1) / (MOST_THREADS * kPackLanes) + 1;
  const auto place = [&](u32 pass, u32 pack) {
    return Place<kPlain>(norm, row, u64(pass) * MOST_THREADS + (threadIdx.x / kWarp * NORM_PACKS + pack) * kWarp + threadIdx.x % kWarp);
  };
  Pack values[NORM_PACKS], weights[NORM_PACKS], residuals[NORM_PACKS];
  u32 parts[NORM_PACKS], squares = 0, levels = 0;
#pragma unroll 1
  for (u32 pass = 0; pass < passes; ++pass) {
#pragma unroll
    for (u32 pack = 0; pack < NORM_PACKS; ++pack) {
      const Place<kPlain> at = place(pass, pack);
      values[pack] = at.load(norm.source), residuals[pack] = at.load(norm.residual), weights[pack] = at.weight();
    }
#pragma unroll
    for (u32 pack = 0; pack < NORM_PACKS; ++pack) {
      place(pass, pack).store(norm.residual, values[pack] = add(values[pack], residuals[pack]));
      parts[pack] = sum_of_squares(values[pack]);
    }
    squares = total.combine(parts, Sum{});
    if (passes > 1) squares = add_pass(pass, pass + 1 == passes, squares, levels);
  }
  const float factor = factor_of(norm, squares);
  parts[0] = parts[1] = 0;
#pragma unroll 1
  for (u32 pass = passes; pass--;)
#pragma unroll
    for (u32 pack = 0; pack < NORM_PACKS; ++pack) {
      const Place<kPlain> at = place(pass, pack);
      if (pass + 1 < passes) values[pack] = at.load(norm.residual), weights[pack] = at.weight();
      at.store(norm.target, values[pack] = scaled(norm, values[pack], factor, weights[pack]));
      if (norm.values) parts[pack] = max(parts[pack], at.largest(values[pack]));
    }
  if (!norm.values) return;
  const u32 largest = total.combine(parts, Largest{});
#pragma unroll 1
  for (u32 pass = 0; pass < passes; ++pass)
#pragma unroll
    for (u32 pack = 0; pack < NORM_PACKS; ++pack) {
      const Place<kPlain> at = place(pass, pack);
      at.store_fp8(pass ? at.load(norm.target) : values[pack], largest);
    }
}

__device__ __noinline__ void normalize_any(const NormRows& norm) {
  BlockTotal total;
  for (u64 row = blockIdx.x; row < norm.rows; row += gridDim.x) normalize<false>(norm, row, total);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS / NORM_PACKS, 2)
norm_rows(const __grid_constant__ NormRows norm) {
  const bool plain = is_aligned(norm) && norm.hidden <= MOST_THREADS * kPackLanes && norm.rows == gridDim.x;
  await_previous_kernel();
  start_next_kernel();
  if (BlockTotal total; plain) normalize<true>(norm, blockIdx.x, total);
  else normalize_any(norm);
}

}  // namespace clique
