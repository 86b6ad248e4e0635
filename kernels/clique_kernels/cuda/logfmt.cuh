// LogFMT-10 in a warp: eight threads share a group, and each has sixteen of its values.
#pragma once

#include "device.cuh"
#include "logfmt_math.cuh"

namespace clique {

constexpr u32 kTeam = 8;  // threads

__device__ const Corrections kCorrections = tabulate_corrections();
__shared__ u32 corrections[128];

// Every thread of the block calls this before it encodes or decodes.
__device__ inline void load_corrections() {
  static_assert(CODEC_THREADS >= 128);
  if (threadIdx.x < 128) corrections[threadIdx.x] = kCorrections.of[threadIdx.x];
  __syncthreads();
}

struct One {
  using Words = u32;
  using Floats = float;
  __device__ static u32 bits(float value) { return __float_as_uint(value); }
  __device__ static float floats(u32 bits) { return __uint_as_float(bits); }
  __device__ static float convert(u32 number) { return i32(number); }
  __device__ static u32 truncate(float value) { return __float2uint_rz(value); }
  __device__ static u32 correction(u32 mantissa) { return corrections[mantissa]; }
};

// Sixteen bfloat16 values; or a packet, in the first five words.
struct Share {
  Pack packs[2];

  __device__ u32& word(u32 index) { return packs[index / 4].words[index % 4]; }
  __device__ u32 word(u32 index) const { return packs[index / 4].words[index % 4]; }
  // As a float's bits.
  __device__ u32 value(u32 index) const {
    return index % 2 ? word(index / 2) & 0xffff0000 : word(index / 2) << 16;
  }
};

// The group's metadata. The whole warp calls it. Negating the magnitudes modulo 2^15 makes the
// smallest that is not zero the largest.
__device__ inline u32 survey(const Share& values) {
  u32 most = 0, negated = 0;
#pragma unroll
  for (u32 index = 0; index < 8; ++index) {
    const u32 magnitudes = values.word(index) & 0x7fff7fff;
    most = __vmaxu2(most, magnitudes);
    negated = __vmaxu2(negated, (0x80008000 - magnitudes) & 0x7fff7fff);
  }
  u32 both = __vmaxu2((most & 0xffff) | negated << 16, most >> 16 | (negated & 0xffff0000));
#pragma unroll
  for (u32 distance = 1; distance < kTeam; distance *= 2)
    both = __vmaxu2(both, __shfl_xor_sync(kWholeWarp, both, distance));
  return (both & 0xffff) | ((0x8000 - (both >> 16)) & 0x7fff) << 16;
}

__device__ inline Share make_packet(const Share& values, const Grid& grid) {
  Share packet = {};
#pragma unroll
  for (u32 index = 0; index < 16; ++index) {
    const u32 code = code_of<One>(values.value(index) & ~kSign, grid);
    const u32 word = 9 * index / 32, shift = 9 * index % 32;
    packet.word(word) += code << shift;
    if (shift > 32 - 9) packet.word(word + 1) += code >> (32 - shift);
  }
  u32 signs = 0;  // of the even values in the low half, and of the odd ones in the high half
#pragma unroll
  for (u32 index = 0; index < 8; ++index)
    signs |= values.word(index) >> (15 - 2 * index) & 0x00010001u << 2 * index;
  packet.word(4) |= (signs | signs >> 15) << 16;
  return packet;
}

__device__ inline float read_packet(const Share& packet, u32 index, const Grid& grid) {
  const u32 word = 9 * index / 32;
  const u32 code = __funnelshift_r(packet.word(word), packet.word(word + 1), 9 * index % 32);
  return value_of(level_of<One>(code, packet.word(4) << (15 - index) & kSign, grid.amax, grid.step));
}

}  // namespace clique
