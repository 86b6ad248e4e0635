// A running total over the blocks of one grid, without a second pass: Merrill and Garland's
// decoupled look-back. A block only waits for blocks of lower index, which the GPU starts first.
#pragma once

#include "device.cuh"

namespace clique {

constexpr u32 kWarps = CODEC_THREADS / kWarp;

__device__ inline u32 lane() { return threadIdx.x % kWarp; }
__device__ inline u32 warp() { return threadIdx.x / kWarp; }

// In host memory.
struct Outcome {
  u32 total;
  u32 stalled;  // a block gave up waiting, so the totals after it are too small
};

// What one warp has counted, among the warps of its block.
struct Counted {
  u32 before, all;
};

// Every thread of a block calls `offer` once, and then `total_before`. Work in between hides the
// wait.
struct Chain {
  // One for each block: the serial number, kRunning, and a count. Without kRunning the count is
  // the block's own, and with it that of all blocks up to and including this one.
  u64* links;
  Outcome* outcome;
  u64 serial;  // 31 bits, unlike any that `links` holds

  static constexpr u64 kRunning = 1ull << 32;
  static constexpr u32 kMostPolls = 1 << 24;  // some seconds

  __device__ bool last() const { return blockIdx.x == gridDim.x - 1; }

  // `count` is the warp's.
  __device__ Counted offer(u32 count) const {
    __shared__ u32 counts[kWarps];
    if (!lane()) counts[warp()] = count;
    __syncthreads();
    Counted counted = {};
#pragma unroll
    for (u32 index = 0; index < kWarps; ++index) {
      if (index == warp()) counted.before = counted.all;
      counted.all += counts[index];
    }
    publish(counted.all);
    return counted;
  }

  // Each thread looks at one earlier block, and they add up as far back as a running total.
  __device__ u32 total_before(Counted counted) const {
    __shared__ u64 parts[kWarps];
    u64 total = 0;
#pragma unroll 1
    for (i32 index = i32(blockIdx.x - 1 - threadIdx.x); !(total & kRunning); index -= CODEC_THREADS) {
      const u64 link = index < 0 ? kRunning : await(index);
      const u32 running = __ballot_sync(kWholeWarp, (link & kRunning) != 0);
      u32 sum = running & ((1u << lane()) - 1) ? 0 : u32(link);
#pragma unroll
      for (u32 distance = 1; distance < kWarp; distance *= 2)
        sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      if (!lane()) parts[warp()] = sum | (running ? kRunning : 0);
      __syncthreads();
#pragma unroll
      for (u32 part = 0; part < kWarps; ++part)
        if (!(total & kRunning)) total += parts[part];
      if (!(total & kRunning)) __syncthreads();
    }
    publish(total + counted.all);
    if (last() && threadIdx.x == 0) outcome->total = u32(total) + counted.all;
    return u32(total);
  }

 private:
  __device__ void publish(u64 count) const {
    if (threadIdx.x == 0) store_relaxed(links + blockIdx.x, serial << 33 | count);
  }

  __device__ u64 await(u32 block) const {
#pragma unroll 1
    for (u32 polls = 0; polls < kMostPolls; ++polls)
      if (const u64 link = load_relaxed(links + block); link >> 33 == serial) return link;
    outcome->stalled = 1;
    return kRunning;
  }
};

}  // namespace clique
