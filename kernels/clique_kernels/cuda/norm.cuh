// Residual and RMSNorm of one row, by one block. `simd/norm_loops.cpp` gives the same bits.
//
// The squares are added in pairs of neighbours, then pairs of pairs, and so on, as if zeros filled
// the row to a power of two. So the sum depends on no launch shape. A block has a thread for each
// pack of a row, or else MOST_THREADS, and then takes several passes.
#pragma once

#include "arguments.cuh"
#include "logfmt_math.cuh"
#include "numbers.cuh"
#include "packs.cuh"

namespace clique {

using Number = Element<CLIQUE_DTYPE>;
constexpr u32 kPackLanes = sizeof(Pack) / sizeof(Number::Stored);

template <class E = Number>
__device__ inline float lane_of(Pack pack, u32 lane) {
  if constexpr (kPackLanes == 4) return __uint_as_float(pack.words[lane]);
  else return E::widen(pack.words[lane / 2] >> lane % 2 * 16);
}

// Rounds `value(lane)` to the arrays' type.
template <class E = Number, class Value>
__device__ inline Pack rounded(Value value) {
  Pack pack;
#pragma unroll
  for (u32 word = 0; word < 4; ++word)
    if constexpr (sizeof(typename E::Stored) == 4) pack.words[word] = __float_as_uint(canonical(value(word)));
    else pack.words[word] = E::narrow(value(2 * word), value(2 * word + 1));
  return pack;
}

struct OneFloat {
  using Words = u32;
  using Floats = float;
  __device__ static u32 bits(float value) { return __float_as_uint(value); }
  __device__ static float floats(u32 bits) { return __uint_as_float(bits); }
};

// Whether every row takes one pass, in aligned packs.
__device__ inline bool is_plain(const NormRows& norm) {
  const u64 bytes = norm.hidden * sizeof(Number::Stored);
  const u64 bits = bytes | u64(norm.source) | u64(norm.target) | u64(norm.residual) | u64(norm.weight);
  return bits % sizeof(Pack) == 0 && bytes <= MOST_THREADS * sizeof(Pack);
}

template <bool kPlain>
class RowNorm {
 public:
  __device__ explicit RowNorm(const NormRows& norm)
      : passes(kPlain ? 1 : (norm.hidden - 1) / (MOST_THREADS * kPackLanes) + 1), norm_(norm), row_bytes_(norm.hidden * sizeof(Number::Stored)) {}

  __device__ Pack load(const u8* array, u64 row, u32 pass) const {
    const u64 at = offset(pass);
    if (at >= row_bytes_) return {};
    return kPlain ? *reinterpret_cast<const Pack*>(array + row * row_bytes_ + at) : load_partial(array + row * row_bytes_ + at, row_bytes_ - at);
  }

  // What `run` needs besides the sum.
  __device__ void prefetch_row(u64 row) const {
    if (offset(0) < row_bytes_) prefetch(norm_.residual + row * row_bytes_ + offset(0)), prefetch(norm_.weight + offset(0));
  }

  // `sum(pass)` gives this thread's pack of the ranks' sum.
  // Each loop over the passes starts with the one that is still in registers.
  template <class Sum>
  __device__ void run(u64 row, Sum sum) {
    float squares = 0, levels = 0;
    Pack values, weight;
#pragma unroll 1
    for (u32 pass = 0; pass < passes; ++pass) {
      const Pack x = sum(pass), residual = load(norm_.residual, row, pass);
      weight = load(norm_.weight, 0, pass);
      values = rounded([&](u32 lane) { return lane_of(x, lane) + lane_of(residual, lane); });
      store(norm_.residual, row, pass, values);
      squares = across_block(sum_of_squares(values), [](float a, float b) { return a + b; });
      if (passes > 1) squares = add_pass(pass, squares, levels);
    }
    const float factor = 1 / sqrtf(squares / float(norm_.hidden) + norm_.eps);
#pragma unroll 1
    for (u32 pass = passes; pass--;) {
      if (pass + 1 < passes) values = load(norm_.residual, row, pass), weight = load(norm_.weight, 0, pass);
      values = rounded([&](u32 lane) { return lane_of(values, lane) * factor * (norm_.weight_offset + lane_of(weight, lane)); });
      store(norm_.target, row, pass, values);
    }
    if (norm_.values) quantise(row, values);
  }

  const u32 passes;

 private:
  __device__ u64 first_element(u32 pass) const { return (u64(pass) * blockDim.x + threadIdx.x) * kPackLanes; }
  __device__ u64 offset(u32 pass) const { return first_element(pass) * sizeof(Number::Stored); }

  __device__ void store(u8* array, u64 row, u32 pass, Pack pack) const {
    const u64 at = offset(pass);
    if (at >= row_bytes_) return;
    kPlain ? store_data(array + row * row_bytes_ + at, pack) : store_partial(array + row * row_bytes_ + at, row_bytes_ - at, pack);
  }

  __device__ static float sum_of_squares(Pack pack) {
    float sums[kPackLanes];
#pragma unroll
    for (u32 lane = 0; lane < kPackLanes; ++lane) sums[lane] = lane_of(pack, lane) * lane_of(pack, lane);
#pragma unroll
    for (u32 step = 1; step < kPackLanes; step *= 2)
#pragma unroll
      for (u32 lane = 0; lane < kPackLanes; lane += 2 * step) sums[lane] += sums[lane + step];
    return sums[0];
  }

  template <class T, class Combine>
  __device__ T across_block(T value, Combine combine) {
    __shared__ T of_warps[2][kWarp];  // in turn, so that one barrier is enough
    const auto across_warp = [&] {
#pragma unroll
      for (u32 step = 1; step < kWarp; step *= 2) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
    };
    const u32 lane = threadIdx.x % kWarp;
    across_warp();
    if (lane == 0) of_warps[turn_][threadIdx.x / kWarp] = value;
    __syncthreads();
    value = lane < blockDim.x / kWarp ? of_warps[turn_][lane] : T(0);
    across_warp();
    turn_ ^= 1;
    return value;
  }

  // Lane l of `levels` has the sum of 2^l earlier passes, if that is a bit of `pass`. After the last
  // pass, the result is the row's.
  __device__ float add_pass(u32 pass, float sum, float& levels) const {
    u32 level = 0;
    for (; pass >> level & 1 || (pass + 1 == passes && pass >> level); ++level)
      if (pass >> level & 1) sum += __shfl_sync(kWholeWarp, levels, level);
    if (threadIdx.x % kWarp == level) levels = sum;
    return sum;
  }

  __device__ void quantise(u64 row, Pack first) {
    u32 largest = 0;
#pragma unroll 1
    for (u32 pass = 0; pass < passes; ++pass) {
      const Pack values = pass ? load(norm_.target, row, pass) : first;
#pragma unroll
      for (u32 lane = 0; lane < kPackLanes; ++lane)
        if (first_element(pass) + (kPlain ? 0 : lane) < norm_.hidden) largest = max(largest, __float_as_uint(lane_of(values, lane)) & ~kSign);
    }
    const float scale = e4m3_scale_of<OneFloat>(__uint_as_float(across_block(largest, [](u32 a, u32 b) { return max(a, b); })));
    if (threadIdx.x == 0) store_partial(norm_.scales + 4 * row, 4, Pack{{__float_as_uint(scale)}});
#pragma unroll 1
    for (u32 pass = 0; pass < passes && first_element(pass) < norm_.hidden; ++pass) {
      const Pack values = pass ? load(norm_.target, row, pass) : first;
      Pack bytes{};
#pragma unroll
      for (u32 lane = 0; lane < kPackLanes; ++lane) bytes.words[lane / 4] |= to_e4m3<OneFloat>(lane_of(values, lane) / scale) << lane % 4 * 8;
      u8* const to = norm_.values + row * norm_.hidden + first_element(pass);
      const u64 left = min(norm_.hidden - first_element(pass), u64(kPackLanes));
      if (left == 8 && aligned(to, 8)) *reinterpret_cast<u64*>(to) = half_of(bytes, 0);
      else store_pieces(to, left, bytes);
    }
  }

  const NormRows& norm_;
  const u64 row_bytes_;
  u32 turn_ = 0;
};

}  // namespace clique
