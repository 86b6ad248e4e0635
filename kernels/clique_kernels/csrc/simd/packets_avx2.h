// What `simd/packets.h` does, to the bit, with x86's byte shuffles.
#pragma once

#include "simd/packets.h"

namespace clique {
namespace {
namespace shuffled {

// The corrections as tables of 16 bytes, since a shuffle is far quicker than a gather. A shuffle
// gives 0 for a negative index, so the tables up to a mantissa's own all answer for it, and each
// is stored as its exclusive or with the one before.
struct Planes {
  u8 of[3][128];
};

constexpr Planes kPlanes = [] {
  Planes planes{};
  for (u32 mantissa = 0; mantissa < 128; ++mantissa) {
    const u32 change = kCorrections.of[mantissa] ^ (mantissa < 16 ? 0 : kCorrections.of[mantissa - 16]);
    for (u32 byte = 0; byte < 3; ++byte) planes.of[byte][mantissa] = change >> 8 * byte & 255;
  }
  return planes;
}();

__m256i twice(const u8* sixteen) { return _mm256_broadcastsi128_si256(load<__m128i>(sixteen)); }

// `code_of` for 16 logarithms, given as their low and high halves. The packing makes negative
// levels 0, and undoes the order of the unpacking.
__m256i codes_of(__m256i low, __m256i high, const Grid& grid) {
  const auto levels = [&](__m256i logarithms) {
    const __m256 units = _mm256_cvtepi32_ps(_mm256_sub_epi32(logarithms, _mm256_set1_epi32(grid.lo)));
    return _mm256_cvttps_epi32(units * grid.per_unit + grid.offset);
  };
  return _mm256_packus_epi32(levels(_mm256_unpacklo_epi16(low, high)),
                             levels(_mm256_unpackhi_epi16(low, high)));
}

// Of eight codes, code i starts at bit i of byte i. The first eight make bytes 0 to 8 of the
// packet, and the others bytes 9 to 17, which are stored from byte 4 on.
void write_packet(__m256i codes, u16 signs, u8* packet) {
  constexpr char _ = -1;
  const __m256i shifted = _mm256_mullo_epi16(
      codes, _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128));
  const __m256i lows = _mm256_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, _, _, _, _, _, _, _, _,
                                        _, _, _, _, _, 0, 2, 4, 6, 8, 10, 12, 14, _, _, _);
  const __m256i highs = _mm256_setr_epi8(_, 1, 3, 5, 7, 9, 11, 13, 15, _, _, _, _, _, _, _,
                                         _, _, _, _, _, _, 1, 3, 5, 7, 9, 11, 13, 15, _, _);
  const __m256i bytes = _mm256_shuffle_epi8(shifted, lows) | _mm256_shuffle_epi8(shifted, highs);
  const __m128i first = _mm256_castsi256_si128(bytes);
  store(packet, first);
  store(packet + 4, _mm256_extracti128_si256(bytes, 1) | _mm_srli_si128(first, 4));
  store(packet + 18, signs);
}

void write_packets(const u8* values, const Grid& grid, u8* packets) {
  if (grid.boost != 1) return portable::write_packets(values, grid, packets);
  const __m256i mantissa = _mm256_set1_epi16(127), magnitude = _mm256_set1_epi16(0x7fff), zero{};
  for (const u8* const end = values + kRawBytes; values < end; values += 64, packets += 40) {
    const __m256i a = load<__m256i>(values), b = load<__m256i>(values + 32);
    __m256i index = _mm256_packus_epi16(a & mantissa, b & mantissa), bytes[3] = {};
    for (u32 table = 0; table < 128; table += 16) {
      for (u32 byte = 0; byte < 3; ++byte)
        bytes[byte] ^= _mm256_shuffle_epi8(twice(kPlanes.of[byte] + table), index);
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
      // Or else the compiler does all the shuffles first, and keeps their results in memory.
      asm("" : "+x"(bytes[0]), "+x"(bytes[1]), "+x"(bytes[2]), "+x"(index));
    }
    const u32 signs = _mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(a, b), 0xd8));
    const __m256i high_a = _mm256_add_epi16(a & magnitude, _mm256_unpacklo_epi8(bytes[2], zero));
    const __m256i high_b = _mm256_add_epi16(b & magnitude, _mm256_unpackhi_epi8(bytes[2], zero));
    write_packet(codes_of(_mm256_unpacklo_epi8(bytes[0], bytes[1]), high_a, grid), signs, packets);
    write_packet(codes_of(_mm256_unpackhi_epi8(bytes[0], bytes[1]), high_b, grid), signs >> 16,
                 packets + 20);
  }
}

// The two bytes that hold each code of half a packet, one pair in each lane.
__m256i byte_pairs(const u8* packet, u32 half) {
  const __m256i lanes = _mm256_setr_epi32(0, 0x101, 0x202, 0x303, 0x404, 0x505, 0x606, 0x707);
  const __m256i first = _mm256_set1_epi32(half ? 0x0605 : 0x0100);
  return _mm256_shuffle_epi8(twice(packet + 4 * half), _mm256_add_epi32(lanes, first));
}

void read_packets(const u8* packets, const Grid grid, Level<Many>* levels) {
  for (u32 at = 0; at < kGroup; at += 16, packets += 20) {
    const Words signs = Words{} + load<u32>(packets + 16);
    const auto give = [&](u32 first, Words pairs, Words lanes) {
      const Words sign = signs << (15 - first - lanes) & kSign;
      *levels++ = level_of<Many>(pairs >> lanes % 8, sign, grid.amax, grid.step);
    };
#if defined(__AVX512F__)
    const __m512i low = _mm512_castsi256_si512(byte_pairs(packets, 0));
    give(0, (Words)_mm512_inserti32x8(low, byte_pairs(packets, 1), 1),
         Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
#else
    for (u32 half = 0; half < 2; ++half)
      give(8 * half, (Words)byte_pairs(packets, half), Words{0, 1, 2, 3, 4, 5, 6, 7});
#endif
  }
}

}  // namespace shuffled
}  // namespace
}  // namespace clique
