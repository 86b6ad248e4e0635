// A cast group's packets, written and read with vectors of any width. As in `simd/simd.h`, nothing
// here may have external linkage.
#pragma once

#include "cuda/logfmt_math.cuh"
#include "simd/simd.h"

namespace clique {
namespace {

constexpr Corrections kCorrections = tabulate_corrections();
constexpr u32 kLanes = kVectorBytes / 4;
using Quads = Vector<u64>;  // four values in each lane

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

struct One {
  using Words = u32;
  using Floats = float;
  static u32 bits(float value) { return load<u32>(&value); }
  static float floats(u32 bits) { return load<float>(&bits); }
  static float convert(u32 number) { return i32(number); }
  static u32 correction(u32 mantissa) { return kCorrections.of[mantissa]; }
};

struct Many {
  using Words = clique::Words;
  using Floats = clique::Floats;
  static Words bits(Floats value) { return (Words)value; }
  static Floats floats(Words bits) { return (Floats)bits; }
  static Floats convert(Words number) { return __builtin_convertvector((Vector<i32>)number, Floats); }
  static Words truncate(Floats value) {
    return (Words) __builtin_convertvector(value > 0 ? value : Floats{}, Vector<i32>);
  }
  static Words correction(Words mantissa) {
    for (u32 lane = 0; lane < kLanes; ++lane) mantissa[lane] = kCorrections.of[mantissa[lane]];
    return mantissa;
  }
};

Floats widen(const void* halves) { return BFloat16::widen(load<Halves>(halves)); }

// Each lane must fit in 16 bits.
Halves narrow(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i all = (__m256i)words;
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

namespace portable {

// A packet is made of four quads, each with its codes in bits 0 to 35 and its signs in 60 to 63.
void write_packets(const u8* values, const Grid& grid, u8* packets) {
  u16 codes[kGroup];
  for (u32 at = 0; at < kGroup; at += kLanes)
    store(codes + at, narrow(code_of<Many>((Words)widen(values + 2 * at) & ~kSign, grid)));
  u64 quads[kGroup / 4];
  for (u32 at = 0; at < kGroup; at += 2 * kLanes) {
    const Words two = load<Words>(codes + at);
    const Quads pairs = (Quads)((two & 511) | two >> 16 << 9);
    Quads signs = load<Quads>(values + 2 * at) >> 15 & 0x0001000100010001;
    signs |= signs >> 15;
    store(quads + at / 4, (pairs & 0x3ffff) | pairs >> 32 << 18 | (signs | signs >> 30) << 60);
  }
  for (const u64* q = quads; q < quads + kGroup / 4; q += 4, packets += 20) {
    constexpr u64 mask = (1ull << 36) - 1;
    const u32 signs = q[0] >> 60 | q[1] >> 60 << 4 | q[2] >> 60 << 8 | q[3] >> 60 << 12;
    store<u64>(packets, (q[0] & mask) | q[1] << 36);
    store<u64>(packets + 8, (q[1] & mask) >> 28 | q[2] << 8 | q[3] << 44);
    store<u32>(packets + 16, u16(q[3] >> 20) | signs << 16);
  }
}

void read_packets(const u8* packets, const Grid& grid, Level<Many>* levels) {
  u64 quads[kGroup / 4];
  for (u64* q = quads; q < quads + kGroup / 4; q += 4, packets += 20) {
    constexpr u64 mask = (1ull << 36) - 1;
    const u64 last = load<u64>(packets + 12), signs = last >> 48;
    q[0] = (load<u64>(packets) & mask) | signs << 60;
    q[1] = (load<u64>(packets + 4) >> 4 & mask) | signs >> 4 << 60;
    q[2] = (load<u64>(packets + 9) & mask) | signs >> 8 << 60;
    q[3] = (last >> 12 & mask) | signs >> 12 << 60;
  }
  u16 fields[kGroup];  // a sign, and a code in the low bits
  for (u32 at = 0; at < kGroup; at += 2 * kLanes) {
    const Quads quad = load<Quads>(quads + at / 4);
    const Words pairs = (Words)((quad & 0x3ffff) | (quad >> 18 & 0x3ffff) << 32);
    Quads signs = quad >> 60;
    signs |= signs << 30;
    signs = ((signs | signs << 15) & 0x0001000100010001) << 15;
    store(fields + at, (pairs & 511) | pairs >> 9 << 16 | (Words)signs);
  }
  for (u32 at = 0; at < kGroup; at += kLanes) {
    const Words field = (Words)widen(fields + at);
    levels[at / kLanes] = level_of<Many>(field >> 16, field & kSign, grid.amax, grid.step);
  }
}

}  // namespace portable
}  // namespace
}  // namespace clique
