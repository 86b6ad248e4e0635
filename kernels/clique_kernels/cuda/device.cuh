// All the inline assembly. The scope is the system, since peers may be on other GPUs, unless
// `one_gpu` says that they are not.
#pragma once

#include "layout.h"
#include "shapes.h"

namespace clique {

constexpr u32 kWarp = 32, kWholeWarp = 0xffffffff;

// Sixteen bytes: what a thread moves in one access.
struct alignas(16) Pack {
  u32 words[4];
};

__device__ inline Pack to_pack(u64 low, u64 high) { return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}}; }
__device__ inline u64 half_of(Pack pack, u32 half) { return pack.words[2 * half] | u64(pack.words[2 * half + 1]) << 32; }

// Sees everything written before the store_release of the value that it returns.
__device__ inline u64 load_acquire(const u64* word, bool one_gpu) {
  u64 value;
  if (one_gpu) asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  else asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// Publishes what this thread has written, and what others wrote before a __syncthreads with it.
__device__ inline void store_release(u64* word, u64 value, bool one_gpu = false) {
  if (one_gpu) asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
  else asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

__device__ inline void store_release(u32* word, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

// Counts 0, 1, ... `limit` - 1, 0, and returns the count before. It both releases and acquires,
// among the threads of one GPU.
__device__ inline u32 count_round(u32* word, u32 limit) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(word), "r"(limit - 1)
               : "memory");
  return before;
}

// Reads and writes that are never cached or torn, and that order nothing else.
template <class T>
__device__ inline T load_relaxed(const T* word) {
  return *static_cast<const volatile T*>(word);
}

template <class T>
__device__ inline void store_relaxed(T* word, T value) {
  *static_cast<volatile T*>(word) = value;
}

// The same for a pack, of which only each half is sure not to be torn.
__device__ inline Pack load_relaxed(const Pack* from) {
  u64 low, high;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(low), "=l"(high)
               : "l"(from)
               : "memory");
  return to_pack(low, high);
}

__device__ inline void store_relaxed(Pack* to, Pack pack) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
               :
               : "l"(to), "l"(half_of(pack, 0)), "l"(half_of(pack, 1))
               : "memory");
}

// Ordinary accesses to data that is used once, and so not worth a place in the L1 cache.
__device__ inline Pack load_data(const void* from) {
  Pack pack;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "l"(from)
               : "memory");
  return pack;
}

__device__ inline void store_data(void* to, Pack pack) {
  asm volatile("st.global.cg.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]),
                 "r"(pack.words[3])
               : "memory");
}

// The blocks of a cluster run together, and can write each other's shared memory. Before Hopper, and
// in a launch without clusters, each block is one by itself.
__device__ inline void store_in_block(u32 block, u32* shared, u32 value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .u32 to; mapa.shared::cluster.u32 to, %0, %1; st.relaxed.cluster.shared::cluster.u32 [to], %2; }"
               :
               : "r"(u32(__cvta_generic_to_shared(shared))), "r"(block), "r"(value)
               : "memory");
#else
  store_relaxed(shared, value);
#endif
}

// After a __syncthreads: all the cluster's blocks have passed theirs. A release would wait for
// stores to global memory too.
__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// With dependent launch, a kernel starts while the one before it is ending. So it calls this before
// it touches global memory.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only for a kernel that waits for nobody any more: the next one's blocks may fill the GPU.
__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline u64 now_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline float half_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// Pairs of sums, rounded to nearest even: the same as through float32, which has over twice the digits.
__device__ inline u32 add_halves(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#if __CUDA_ARCH__ >= 900
__device__ inline u32 add_bfloat16s(u32 a, u32 b) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#endif

// These two round a pair to nearest even. Every NaN becomes 0x7fff.
__device__ inline u32 floats_to_halves(float low, float high) {
  u16 first, second;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(first) : "f"(low));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(second) : "f"(high));
  return first | u32(second) << 16;
}

__device__ inline u32 floats_to_bfloat16s(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  };
  return round(low) | round(high) << 16;
#endif
}

}  // namespace clique
