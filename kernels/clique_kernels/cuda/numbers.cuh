// The arithmetic, which gives the bits of the host's loops. A module is compiled for one
// CLIQUE_DTYPE and CLIQUE_OP.
#pragma once

#include "device.cuh"

namespace clique {

template <class T, bool Float = false>
struct Plain {
  using Stored = T;
  using Wide = T;
  static constexpr bool kFloat = Float;
  __device__ static Wide widen(Stored stored) { return stored; }
};

template <u8 dtype>
struct Element;
template <> struct Element<DType::INT8> : Plain<i8> {};
template <> struct Element<DType::UINT8> : Plain<u8> {};
template <> struct Element<DType::INT16> : Plain<i16> {};
template <> struct Element<DType::UINT16> : Plain<u16> {};
template <> struct Element<DType::INT32> : Plain<i32> {};
template <> struct Element<DType::UINT32> : Plain<u32> {};
template <> struct Element<DType::INT64> : Plain<i64> {};
template <> struct Element<DType::UINT64> : Plain<u64> {};
template <> struct Element<DType::FLOAT32> : Plain<float, true> {};
template <> struct Element<DType::FLOAT64> : Plain<double, true> {};

// Four at a time, since only bitwise ops reach here. Any byte but 0 is true.
template <>
struct Element<DType::BOOL> : Plain<u32> {
  __device__ static u32 widen(u32 four) {
    return ((four & 0x7f7f7f7f) + 0x7f7f7f7f | four) >> 7 & 0x01010101;
  }
};

// The 16-bit floats are narrowed in pairs. As signed integers only NaN is above the host's NaN, so
// taking the minimum gives the host's bits.
template <>
struct Element<DType::FLOAT16> : Plain<float, true> {
  using Stored = u16;
  __device__ static float widen(u16 half) { return half_to_float(half); }
  __device__ static u32 narrow(float low, float high) {
    return __vmins2(floats_to_halves(low, high), 0x7e007e00);
  }
};

template <>
struct Element<DType::BFLOAT16> : Plain<float, true> {
  using Stored = u16;
  __device__ static float widen(u16 half) { return __uint_as_float(u32(half) << 16); }
  __device__ static u32 narrow(float low, float high) {
    return __vmins2(floats_to_bfloat16s(low, high), 0x7fc07fc0);
  }
};

// Where neither is smaller, the union of the bits is right: -0 for two zeros, NaN for any NaN.
__device__ inline float float_min(float a, float b) {
  return a < b ? a : b < a ? b : __uint_as_float(__float_as_uint(a) | __float_as_uint(b));
}

__device__ inline double float_min(double a, double b) {
  const i64 both = __double_as_longlong(a) | __double_as_longlong(b);
  return a < b ? a : b < a ? b : __longlong_as_double(both);
}

// Every NaN becomes the same NaN, since CPUs and GPUs disagree on the payloads that they make.
__device__ inline float canonical(float value) {
  return __uint_as_float(value == value ? __float_as_uint(value) : 0x7fc00000);
}

__device__ inline double canonical(double value) {
  return __longlong_as_double(value == value ? __double_as_longlong(value) : 0x7ff8ll << 48);
}

// The running result for one pack.
template <class E, u8 op>
class Accumulator {
 public:
  __device__ Accumulator() {
#pragma unroll
    for (Wide& total : totals_) total = kAddsFloats ? Wide(-0.0) : Wide();  // which changes nothing that is added to it
  }

  // Packs must be added in rank order.
  __device__ void add(Pack pack, bool first) {
    Lanes lanes{pack};
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const Wide value = E::widen(lanes.values[lane]);
      totals_[lane] = first && !kAddsFloats ? value : combine(totals_[lane], value);
    }
  }

  __device__ Pack finish(u32 count) const {
    const auto result = [&](int lane) {
      if constexpr (op == Op::AVG) return totals_[lane] / Wide(count);
      else return totals_[lane];
    };
    Lanes lanes;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if constexpr (!E::kFloat) lanes.values[lane] = result(lane);
      else if constexpr (kLanes < 8) lanes.values[lane] = canonical(result(lane));
      else if (lane % 2) lanes.pack.words[lane / 2] = E::narrow(result(lane - 1), result(lane));
    }
    return lanes.pack;
  }

 private:
  using Wide = typename E::Wide;
  static constexpr int kLanes = sizeof(Pack) / sizeof(typename E::Stored);
  static constexpr bool kAddsFloats = E::kFloat && (op == Op::SUM || op == Op::AVG);
  union Lanes {
    Pack pack;
    typename E::Stored values[kLanes];
  };

  __device__ static Wide combine(Wide a, Wide b) {
    if constexpr (op == Op::SUM || op == Op::AVG) return a + b;
    else if constexpr (op == Op::PROD && sizeof(Wide) < 4) return u32(a) * u32(b);
    else if constexpr (op == Op::PROD) return a * b;
    else if constexpr (op == Op::MIN && E::kFloat) return float_min(a, b);
    else if constexpr (op == Op::MAX && E::kFloat) return -float_min(-a, -b);
    else if constexpr (op == Op::MIN) return a < b ? a : b;
    else if constexpr (op == Op::MAX) return a < b ? b : a;
    else if constexpr (op == Op::AND) return a & b;
    else if constexpr (op == Op::OR) return a | b;
    else return a ^ b;
  }

  Wide totals_[kLanes];
};

using Total = Accumulator<Element<CLIQUE_DTYPE>, CLIQUE_OP>;

// Loads from this many ranks are in flight before the first is used.
constexpr u32 kBatch = 4;

// Combines `Packs` packs from each of `count` ranks, which `load(rank, pack)` reads.
template <u32 Packs, class Load>
__device__ inline void combine(u32 count, Pack (&results)[Packs], Load load) {
  Total totals[Packs];
#pragma unroll 1
  for (u32 first = 0; first < count; first += kBatch) {
    Pack loaded[kBatch][Packs] = {};
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i)
#pragma unroll
      for (u32 pack = 0; pack < Packs; ++pack)
        if (first + i < count) loaded[i][pack] = load(first + i, pack);
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i)
#pragma unroll
      for (u32 pack = 0; pack < Packs; ++pack)
        if (first + i < count) totals[pack].add(loaded[i][pack], first + i == 0);
  }
#pragma unroll
  for (u32 pack = 0; pack < Packs; ++pack) results[pack] = totals[pack].finish(count);
}

}  // namespace clique
