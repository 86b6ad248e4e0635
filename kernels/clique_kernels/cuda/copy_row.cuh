// A block copies a token's row.
#pragma once

#include "packs.cuh"

namespace clique {

// To `target(0)`, `target(1)` and so on, where those are not null. A thread has four packs in
// flight, so that a row of up to 16 KiB takes one trip to memory.
template <class Target>
__device__ inline void copy_row(const u8* from, u32 bytes, u32 targets, Target target) {
  constexpr u32 kPacks = 4, kStep = CODEC_THREADS * sizeof(Pack);
#pragma unroll 1
  for (u32 first = threadIdx.x * sizeof(Pack); first < bytes; first += kPacks * kStep) {
    Pack packs[kPacks] = {};
#pragma unroll
    for (u32 index = 0; index < kPacks; ++index)
      if (const u32 at = first + index * kStep; at < bytes) packs[index] = load_partial(from + at, bytes - at);
#pragma unroll 1
    for (u32 which = 0; which < targets; ++which) {
      u8* const to = target(which);
      if (!to) continue;
#pragma unroll
      for (u32 index = 0; index < kPacks; ++index)
        if (const u32 at = first + index * kStep; at < bytes) store_partial(to + at, bytes - at, packs[index]);
    }
  }
}

__device__ inline void copy_row(const u8* from, u32 bytes, u8* to) {
  copy_row(from, bytes, 1, [&](u32) { return to; });
}

}  // namespace clique
