// Residual and RMSNorm, a pack at a time. `simd/norm_loops.cpp` gives the same bits.
//
// A row's squares are added in pairs of neighbours, then pairs of pairs, and so on, as if zeros
// filled the row to a power of two. So the sum does not depend on how threads share the row.
#pragma once

#include "arguments.cuh"
#include "logfmt_math.cuh"
#include "numbers.cuh"
#include "packs.cuh"

namespace clique {

using Number = Element<CLIQUE_DTYPE>;
constexpr u32 kItemBytes = sizeof(Number::Stored), kPackLanes = sizeof(Pack) / kItemBytes;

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

__device__ inline Pack add(Pack a, Pack b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kItemBytes == 2) {
#pragma unroll
    for (u32 word = 0; word < 4; ++word)
      a.words[word] = CLIQUE_DTYPE == DType::FLOAT16 ? __vmins2(add_halves(a.words[word], b.words[word]), 0x7e007e00)
                                                     : __vmins2(add_bfloat16s(a.words[word], b.words[word]), 0x7fc07fc0);
    return a;
  }
#endif
  return rounded([&](u32 lane) { return lane_of(a, lane) + lane_of(b, lane); });
}

// Numbers that are never negative, combined as their bits.
struct Sum {
  __device__ u32 operator()(u32 a, u32 b) const { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); }
};
struct Largest {
  __device__ u32 operator()(u32 a, u32 b) const { return max(a, b); }
};

template <class Combine>
__device__ inline u32 across_warp(u32 value, Combine combine) {
#pragma unroll
  for (u32 step = 1; step < kWarp; step *= 2) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

__device__ inline u32 sum_of_squares(Pack pack) {
  float sums[kPackLanes];
#pragma unroll
  for (u32 lane = 0; lane < kPackLanes; ++lane) sums[lane] = lane_of(pack, lane) * lane_of(pack, lane);
#pragma unroll
  for (u32 step = 1; step < kPackLanes; step *= 2)
#pragma unroll
    for (u32 lane = 0; lane < kPackLanes; lane += 2 * step) sums[lane] += sums[lane + step];
  return __float_as_uint(sums[0]);
}

__device__ inline float factor_of(const NormRows& norm, u32 squares) {
  return __frcp_rn(sqrtf(__uint_as_float(squares) / float(norm.hidden) + norm.eps));
}

__device__ inline Pack scaled(const NormRows& norm, Pack values, float factor, Pack weight) {
  return rounded([&](u32 lane) { return lane_of(values, lane) * factor * (norm.weight_offset + lane_of(weight, lane)); });
}

struct OneFloat {
  using Words = u32;
  using Floats = float;
  __device__ static u32 bits(float value) { return __float_as_uint(value); }
  __device__ static float floats(u32 bits) { return __uint_as_float(bits); }
};

__device__ inline bool is_aligned(const NormRows& norm) {
  return (norm.hidden * kItemBytes | u64(norm.source) | u64(norm.target) | u64(norm.residual) | u64(norm.weight)) % sizeof(Pack) == 0;
}

// One pack of one row, which may be past the row's end.
template <bool kAligned>
class Place {
 public:
  __device__ Place(const NormRows& norm, u64 row, u64 pack)
      : norm_(norm), row_(row), first_(pack * kPackLanes), offset_((row * norm.hidden + first_) * kItemBytes) {}

  __device__ Pack load(const u8* array) const { return load_at(array + offset_); }
  __device__ Pack weight() const { return load_at(norm_.weight + first_ * kItemBytes); }
  __device__ void store(u8* array, Pack pack) const {
    if (exists()) kAligned ? store_data(array + offset_, pack) : store_partial(array + offset_, left() * kItemBytes, pack);
  }

  __device__ u32 largest(Pack values) const {
    u32 most = 0;
#pragma unroll
    for (u32 lane = 0; lane < kPackLanes; ++lane)
      if (first_ + (kAligned ? 0 : lane) < norm_.hidden) most = max(most, __float_as_uint(lane_of(values, lane)) & ~kSign);
    return most;
  }

  // `largest` is the row's.
  __device__ void store_fp8(Pack values, u32 largest) const {
    if (!exists()) return;
    const float scale = e4m3_scale_of<OneFloat>(__uint_as_float(largest));
    if (!first_) store_pieces(norm_.scales + 4 * row_, 4, Pack{{__float_as_uint(scale)}});
    Pack bytes{};
#pragma unroll
    for (u32 lane = 0; lane < kPackLanes; ++lane) bytes.words[lane / 4] |= to_e4m3<OneFloat>(lane_of(values, lane) / scale) << lane % 4 * 8;
    u8* const to = norm_.values + offset_ / kItemBytes;
    if (kPackLanes == 8 && left() >= 8 && aligned(to, 8)) *reinterpret_cast<u64*>(to) = half_of(bytes, 0);
    else store_pieces(to, min(left(), u64(kPackLanes)), bytes);
  }

 private:
  __device__ bool exists() const { return first_ < norm_.hidden; }
  __device__ u64 left() const { return norm_.hidden - first_; }
  __device__ Pack load_at(const u8* from) const {
    return !exists() ? Pack{} : kAligned ? load_data(from) : load_partial(from, left() * kItemBytes);
  }

  const NormRows& norm_;
  const u64 row_, first_, offset_;
};

}  // namespace clique
