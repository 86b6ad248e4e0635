// Compiled once for each instruction set, into the namespace CLIQUE_ISA.
#include "codec_loops.h"

#include "../cuda/logfmt_math.cuh"
#include "lanes.h"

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
  static Words truncate(Floats value) { return (Words) __builtin_convertvector(value, Vector<i32>); }
  static Words correction(Words mantissa) {
#if defined(__AVX512F__)
    const auto among = [&](u32 first) {  // 32 entries
      const u32* const entries = kCorrections.of + first;
      return (Words)_mm512_permutex2var_epi32(load<__m512i>(entries), (__m512i)mantissa,
                                              load<__m512i>(entries + 16));
    };
    const auto odd = (mantissa & 32) != 0;
    return mantissa < 64 ? (odd ? among(32) : among(0)) : (odd ? among(96) : among(64));
#elif defined(__AVX2__)
    return (Words)_mm256_i32gather_epi32((const int*)kCorrections.of, (__m256i)mantissa, 4);
#else
    const u32* const of = kCorrections.of;
    return Words{of[mantissa[0]], of[mantissa[1]], of[mantissa[2]], of[mantissa[3]]};
#endif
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

// Negating the magnitudes modulo 2^15 makes the smallest that is not zero the largest.
u32 survey(const u8* values) {
  i16 most = 0, most_negated = 0;
  for (u32 index = 0; index < kGroup; ++index) {
    const u16 bits = load<u16>(values + 2 * index);
    const i16 magnitude = bits & 0x7fff, negated = -bits & 0x7fff;
    most = magnitude > most ? magnitude : most;
    most_negated = negated > most_negated ? negated : most_negated;
  }
  return most | (-most_negated & 0x7fff) << 16;
}

// A packet is made of four quads, each with its codes in bits 0 to 35 and its signs in 60 to 63.
void cast(const u8* values, u32 meta, u8* packets) {
  const Grid grid = grid_of<One>(meta);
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

// Calls `take(index, values)` for each vector of a group, and returns where the next group starts.
template <class Take>
const u8* read_group(const u8* group, u32 meta, u32 codec, Take take) {
  if (!is_cast(meta, codec)) {
    for (u32 at = 0; at < kGroup; at += kLanes) take(at, widen(group + 2 * at));
    return group + kRawBytes;
  }
  u64 quads[kGroup / 4];
  for (u64* q = quads; q < quads + kGroup / 4; q += 4, group += 20) {
    constexpr u64 mask = (1ull << 36) - 1;
    const u64 last = load<u64>(group + 12), signs = last >> 48;
    q[0] = (load<u64>(group) & mask) | signs << 60;
    q[1] = (load<u64>(group + 4) >> 4 & mask) | signs >> 4 << 60;
    q[2] = (load<u64>(group + 9) & mask) | signs >> 8 << 60;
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
  const Grid grid = grid_of<One>(meta);
  for (u32 at = 0; at < kGroup; at += kLanes) {
    const Words field = (Words)widen(fields + at);
    take(at, value_of<Many>(field >> 16 & 511, field & kSign, grid.amax, grid.step));
  }
  return group;
}

size_t encode(const u8* values, size_t count, u32 codec, u8* wire) {
  ExactArithmetic exact;
  const size_t groups = count / kGroup, tail = count % kGroup * 2;
  u8* end = wire + groups * kMetaBytes;
  for (size_t group = 0; group < groups; ++group, values += kRawBytes) {
    const u32 meta = survey(values);
    store(wire + group * kMetaBytes, meta);
    if (is_cast(meta, codec)) cast(values, meta, end);
    else std::memcpy(end, values, kRawBytes);
    end += is_cast(meta, codec) ? kCastBytes : kRawBytes;
  }
  if (tail) std::memcpy(end, values, tail);
  return end + tail - wire;
}

size_t measure(const u8* wire, size_t count, u32 codec) {
  const size_t groups = count / kGroup;
  size_t cast = 0;
  for (size_t group = 0; group < groups; ++group)
    cast += is_cast(load<u32>(wire + group * kMetaBytes), codec);
  return groups * kMetaBytes + 2 * count - cast * (kRawBytes - kCastBytes);
}

void decode(const u8* wire, size_t count, u32 codec, u8* floats) {
  ExactArithmetic exact;
  const size_t groups = count / kGroup;
  const u8* next = wire + groups * kMetaBytes;
  for (size_t group = 0; group < groups; ++group, floats += 4 * kGroup)
    next = read_group(next, load<u32>(wire + group * kMetaBytes), codec,
                      [&](u32 at, Floats values) { store(floats + 4 * at, values); });
  for (u32 at = 0; at < count % kGroup; ++at)
    store(floats + 4 * at, u32(load<u16>(next + 2 * at)) << 16);
}

void mix(const Mixture& mixture, size_t count, u32 codec, u8* values) {
  ExactArithmetic exact;
  const size_t groups = count / kGroup, tail = count % kGroup * 2;
  Term *const first = mixture.terms, *const end = first + mixture.count;
  for (Term* term = first; term < end; ++term)
    term->cursor = term->start + (codec ? groups * kMetaBytes : 0);
  for (size_t group = 0; group < groups + bool(tail); ++group, values += kRawBytes) {
    const bool whole = group < groups;
    Floats sums[kGroup / kLanes];
    for (Floats& sum : sums) sum = mixture.start - Floats{};
    u8 padded[kRawBytes];
    if (!whole) std::memset(padded, 0, sizeof padded);
    for (Term* term = first; term < end; ++term) {
      if (!whole) std::memcpy(padded, term->cursor, tail);
      const u32 meta = whole && codec ? load<u32>(term->start + group * kMetaBytes) : 0;
      const float weight = term->weight;
      term->cursor = read_group(whole ? term->cursor : padded, meta, codec,
                                [&](u32 at, Floats value) { sums[at / kLanes] += weight * value; });
    }
    if (mixture.divisor != 1)
      for (Floats& sum : sums) sum /= mixture.divisor;
    for (u32 at = 0; at < kGroup; at += kLanes)
      store((whole ? values : padded) + 2 * at, narrow(to_bfloat16<Many>(sums[at / kLanes])));
    if (!whole) std::memcpy(values, padded, tail);
  }
}

void quantise(const u8* values, size_t groups, u8* bytes, u8* scales) {
  ExactArithmetic exact;
  for (size_t group = 0; group < groups; ++group, values += kRawBytes, bytes += kGroup) {
    const float scale = e4m3_scale<One>(survey(values));
    store(scales + 4 * group, scale);
    u16 wide[kGroup];
    for (u32 at = 0; at < kGroup; at += kLanes)
      store(wide + at, narrow(to_e4m3<Many>(widen(values + 2 * at) / scale)));
    for (u32 at = 0; at < kGroup; ++at) bytes[at] = wide[at];
  }
}

}  // namespace

namespace CLIQUE_ISA {

extern const CodecLoops kCodecLoops{encode, measure, decode, mix, quantise};

}  // namespace CLIQUE_ISA
}  // namespace clique
