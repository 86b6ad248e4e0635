// Compiled once for each instruction set, into the namespace CLIQUE_ISA.
#include "simd/codec_loops.h"

#include "simd/packets.h"

#if defined(__AVX2__)
#include "simd/packets_avx2.h"
#endif

namespace clique {
namespace {

#if defined(__AVX2__)
namespace packets = shuffled;
#else
namespace packets = portable;
#endif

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

// Calls `take(index, values)` for each vector of a group, and returns where the next group starts.
template <class Take>
const u8* read_group(const u8* group, u32 meta, u32 codec, Take take) {
  if (!is_cast(meta, codec)) {
    for (u32 at = 0; at < kGroup; at += kLanes) take(at, widen(group + 2 * at));
    return group + kRawBytes;
  }
  Level<Many> levels[kGroup / kLanes];
  packets::read_packets(group, grid_of<One>(meta), levels);
#pragma GCC unroll 16
  for (u32 at = 0; at < kGroup; at += kLanes) take(at, value_of(levels[at / kLanes]));
  return group + kCastBytes;
}

size_t encode(const u8* values, size_t count, u32 codec, u8* wire) {
  ExactArithmetic exact;
  const size_t groups = count / kGroup, tail = count % kGroup * 2;
  u8* end = wire + groups * kMetaBytes;
  // Finding a grid is one long chain of dependent steps, so several are found side by side.
  constexpr size_t kBatch = 8;
  for (size_t first = 0; first < groups; first += kBatch) {
    const size_t batch = groups - first < kBatch ? groups - first : kBatch;
    u32 metas[kBatch];
    Grid grids[kBatch];
    for (size_t index = 0; index < batch; ++index) metas[index] = survey(values + index * kRawBytes);
    for (size_t index = 0; index < batch; ++index)
      if (is_cast(metas[index], codec)) grids[index] = grid_of<One>(metas[index]);
    for (size_t index = 0; index < batch; ++index, values += kRawBytes) {
      const bool cast = is_cast(metas[index], codec);
      store(wire + (first + index) * kMetaBytes, metas[index]);
      if (cast) packets::write_packets(values, grids[index], end);
      else std::memcpy(end, values, kRawBytes);
      end += cast ? kCastBytes : kRawBytes;
    }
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
