// Packs at any alignment, and at the end of an array. Nothing past the end is touched.
#pragma once

#include "device.cuh"

namespace clique {

__device__ inline bool aligned(const void* address, u64 bytes) {
  return reinterpret_cast<u64>(address) % bytes == 0;
}

__device__ __noinline__ Pack load_pieces(const u8* from, u64 left) {
  Pack pack;
#pragma unroll
  for (u32 word = 0; word < 4; ++word) {
    const u32 at = 4 * word;
    u32 value = 0;
    if (left >= at + 4 && aligned(from, 4)) {
      value = *reinterpret_cast<const u32*>(from + at);
    } else {
#pragma unroll 1
      for (u32 byte = 0; byte < 4 && at + byte < left; ++byte) value |= from[at + byte] << 8 * byte;
    }
    pack.words[word] = value;
  }
  return pack;
}

__device__ __noinline__ void store_pieces(u8* to, u64 left, Pack pack) {
#pragma unroll
  for (u32 word = 0; word < 4; ++word) {
    const u32 at = 4 * word, value = pack.words[word];
    if (left >= at + 4 && aligned(to, 4)) {
      *reinterpret_cast<u32*>(to + at) = value;
    } else {
#pragma unroll 1
      for (u32 byte = 0; byte < 4 && at + byte < left; ++byte) to[at + byte] = value >> 8 * byte;
    }
  }
}

// `left` is how many bytes the array has from here on.
__device__ inline Pack load_partial(const u8* from, u64 left) {
  return left >= 16 && aligned(from, 16) ? load_data(from) : load_pieces(from, left);
}

__device__ inline void store_partial(u8* to, u64 left, Pack pack) {
  if (left >= 16 && aligned(to, 16)) store_data(to, pack);
  else store_pieces(to, left, pack);
}

}  // namespace clique
