// The arithmetic of LogFMT-10 and E4M3, which the host's loops include too. It uses no library
// function and no fused operation, so every CPU and GPU makes the same bytes and the same values.
//
// `L` says what a lane of numbers is: one number, or a vector. It has the types Words (unsigned)
// and Floats, and the functions bits, floats, convert (from signed), truncate (which makes
// negative numbers 0) and correction.
#pragma once

#include "layout.h"

#ifdef __CUDACC__
#define CLIQUE_SHARED __device__ static
#else
#define CLIQUE_SHARED [[gnu::always_inline]] static inline
#endif

namespace clique {

constexpr u32 kGroup = 128;  // values
constexpr u32 kMetaBytes = 4, kRawBytes = 256, kCastBytes = 160;
constexpr u32 kSign = 0x80000000, kQuietNan = 0x7fc00000;

// `meta` is amax | amin << 16. `codec` is as in a signature: its low 15 bits are the smallest
// magnitude that is not under the limit, and never above infinity's.
CLIQUE_SHARED bool is_cast(u32 meta, u32 codec) {
  const u32 amax = meta & 0x7fff, amin = meta >> 16 & 0x7fff;
  return amin < amax && amax < (codec & 0x7fff);
}

// A float's bits are its logarithm in units of 2^-23, but for an error that depends on the
// mantissa alone. A bfloat16 has 128 mantissas.
struct alignas(64) Corrections {
  u32 of[128];
};

CLIQUE_SHARED constexpr Corrections tabulate_corrections() {
  Corrections table{};
  for (u32 mantissa = 0; mantissa < 128; ++mantissa) {
    const double ratio = mantissa / (256.0 + mantissa);  // ln(1 + m / 128) = 2 atanh(ratio)
    double sum = 0, power = ratio;
    for (u32 odd = 1; odd < 32; odd += 2, power *= ratio * ratio) sum += power / odd;
    table.of[mantissa] = u32((2 * sum / 0.6931471805599453 - mantissa / 128.0) * (1 << 23) + 0.5);
  }
  return table;
}

// Only differences of these are used. They are exact, so no precision is lost to a group's scale.
template <class L>
CLIQUE_SHARED typename L::Words logarithm(typename L::Words magnitude, float boost) {
  const typename L::Words bits = L::bits(L::floats(magnitude) * boost);
  return bits + L::correction(bits >> 16 & 127);
}

struct Grid {
  float amax, step;
  float boost;  // makes every value normal that is within the grid
  u32 lo;
  float per_unit, offset;
};

// Of a group that is cast. `L` is one number.
template <class L>
CLIQUE_SHARED Grid grid_of(u32 meta) {
  const u32 amax = meta << 16 & ~kSign, amin = meta & 0x7fff0000;
  const float boost = L::floats(amax) < 0x1p-64f ? 0x1p64f : 1.0f;
  const u32 hi = logarithm<L>(amax, boost), least = logarithm<L>(amin, boost);
  const u32 span = hi - least < 32u << 23 ? hi - least : 32u << 23;
  const float step = L::convert(span) * (0x1p-23f / 510);
  // c = 1/2 + step * ln(2) / 8, to within 5e-7 for any step up to 32 / 510.
  const float offset = 1.5f - step * 0.0866434f;
  return {L::floats(amax), step, boost, hi - span, 510 / L::convert(span), offset};
}

// `magnitude` has a float's bits, and is at most amax: that comes to 511.5, so nothing overflows.
template <class L>
CLIQUE_SHARED typename L::Words code_of(typename L::Words magnitude, const Grid& grid) {
  const typename L::Floats units = L::convert(logarithm<L>(magnitude, grid.boost) - grid.lo);
  return L::truncate(units * grid.per_unit + grid.offset);
}

// A code's value is 2^(fraction - whole) * top. Decoding has two halves, so that a CPU can do
// each for many values in turn, and overlap their long chains of dependent steps.
template <class L>
struct Level {
  typename L::Floats fraction;
  typename L::Words whole;  // in the place of a float's exponent
  typename L::Floats top;
};

// The code is in the low 9 bits, and `sign` is 0 or kSign. The levels are counted down from amax,
// which therefore comes out exactly.
template <class L>
CLIQUE_SHARED Level<L> level_of(typename L::Words code, typename L::Words sign, float amax,
                                float step) {
  using Floats = typename L::Floats;
  const typename L::Words below_top = ~code & 511;
  const Floats octaves = L::convert(below_top) * step;
  const Floats whole = octaves + 0x1.8p23f;  // the nearest integer is now in the low bits
  const Floats top = L::floats(L::bits(below_top == 511 ? Floats{} : amax - Floats{}) | sign);
  return {(whole - 0x1.8p23f) - octaves, L::bits(whole) << 23, top};
}

template <class L>
CLIQUE_SHARED typename L::Floats value_of(const Level<L>& level) {
  using Floats = typename L::Floats;
  const Floats f = level.fraction;
  const Floats high = (f * 0.00132186722f + 0.00967169832f) * f + 0.0555089302f;
  const Floats power = ((high * f + 0.24022238f) * f + 0.693146884f) * f + 1.0f;  // 2^f, to 2e-7
  return L::floats(L::bits(power) - level.whole) * level.top;
}

// In the low 16 bits: the nearest bfloat16, and one NaN for all.
template <class L>
CLIQUE_SHARED typename L::Words to_bfloat16(typename L::Floats value) {
  const typename L::Words bits = value == value ? L::bits(value) : typename L::Words{} + kQuietNan;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// What a group is divided by to fit E4M3. `L` is one number.
template <class L>
CLIQUE_SHARED float e4m3_scale_of(float amax) {
  return amax == amax ? (amax < 1e-4f ? 1e-4f : amax) / 448 : L::floats(kQuietNan);
}

template <class L>
CLIQUE_SHARED float e4m3_scale(u32 meta) { return e4m3_scale_of<L>(L::floats(meta << 16 & ~kSign)); }

// Rounds to nearest even. `value` must be under 464 in magnitude, or NaN.
template <class L>
CLIQUE_SHARED typename L::Words to_e4m3(typename L::Floats value) {
  using Words = typename L::Words;
  const Words magnitude = L::bits(value) & ~kSign;
  // The spacing of floats above 2^14 is that of E4M3's subnormals, so the addition rounds.
  const Words tiny = L::bits(L::floats(magnitude) + 0x1p14f) - 0x46800000;
  const Words normal = (magnitude - (120 << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  const Words finite = (magnitude < 121u << 23 ? tiny : normal) | (L::bits(value) >> 24 & 0x80);
  return value == value ? finite : Words{} + 0x7f;
}

}  // namespace clique
