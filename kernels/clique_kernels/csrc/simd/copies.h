// The ways of copying bytes.
#pragma once

#include <algorithm>
#include <cstring>

#include "layout.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace clique {

using Copy = void (*)(u8* to, const u8* from, size_t bytes);

// Above this, glibc's memcpy may use `rep movsb`.
constexpr size_t kVectorCopyBytes = 2048;

// On Zen 3 that is 15 times slower if the target is 1 to 31 bytes further into its page than the
// source, as a large NumPy array is than a box.
inline bool string_copy_crawls([[maybe_unused]] const u8* to, [[maybe_unused]] const u8* from) {
#if defined(__x86_64__)
  const size_t ahead = (reinterpret_cast<size_t>(to) - reinterpret_cast<size_t>(from)) % 4096;
  return ahead && ahead < 32 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

inline void copy(u8* to, const u8* from, size_t bytes) {
  if (!bytes || to == from) return;
  // Hidden from the compiler, which would put its own string instruction in place of the call.
  size_t most = kVectorCopyBytes;
  asm("" : "+r"(most));
  if (bytes > most && string_copy_crawls(to, from))
    for (; bytes > most; to += most, from += most, bytes -= most) std::memcpy(to, from, most);
  std::memcpy(to, from, bytes);
}

#if defined(__x86_64__)
// Writes past the caches, so the target is not read first. A core has more misses in flight with
// four runs at once than with one, and with AVX's stores than with twice as many of SSE's. The runs
// start in different quarters of a page: on Zen 3, a load that looks like the last run's store to
// the low 12 bits makes the copy ten times slower.
[[gnu::target("avx")]] inline void stream(u8* to, const u8* from, size_t bytes) {
  constexpr size_t kLine = 64, kRuns = 4, kQuarter = 1024;
  if (to == from || bytes < 2 * kRuns * kQuarter) return copy(to, from, bytes);
  const size_t head = -reinterpret_cast<size_t>(to) % kLine;
  const size_t quarters = (bytes - head) / (kRuns * kQuarter);
  const size_t run = ((quarters - 1) | 1) * kQuarter, end = head + kRuns * run;
  copy(to, from, head);
  for (size_t first = head; first < head + run; first += kLine) {
    for (size_t at = first; at < end; at += run) {
      const auto* const halves = reinterpret_cast<const __m256i_u*>(from + at);
      const __m256i low = _mm256_loadu_si256(halves), high = _mm256_loadu_si256(halves + 1);
      __m256i* const line = reinterpret_cast<__m256i*>(to + at);
      _mm256_stream_si256(line, low), _mm256_stream_si256(line + 1, high);
    }
  }
  _mm_sfence();
  copy(to + end, from + end, bytes - end);
}

// The same in one run of whole lines, which is up to a fifth faster on Zen 5.
[[gnu::target("avx512f")]] inline void stream_lines(u8* to, const u8* from, size_t bytes) {
  if (to == from) return;
  size_t at = std::min(-reinterpret_cast<size_t>(to) % 64, bytes);
  copy(to, from, at);
  for (; at + 64 <= bytes; at += 64)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  _mm_sfence();
  copy(to + at, from + at, bytes - at);
}

[[gnu::target("avx")]] inline void swap_vectors(u8* lane, u8* to, const u8* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(__m256i)) {
    auto* const place = reinterpret_cast<__m256i_u*>(lane + at);
    const __m256i taken = *place, given = *reinterpret_cast<const __m256i_u*>(from + at);
    *place = given, *reinterpret_cast<__m256i_u*>(to + at) = taken;
  }
}
#endif

// Copies `lane` to `to`, and `from` to `lane`, in one pass. Returns how much of that it has done.
inline size_t swap_through([[maybe_unused]] u8* lane, [[maybe_unused]] u8* to, [[maybe_unused]] const u8* from,
                           [[maybe_unused]] size_t bytes) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx")) return swap_vectors(lane, to, from, bytes -= bytes % 64), bytes;
#endif
  return 0;
}

// For results of which all ranks together write `total` bytes. From 16 MiB, they would be out of
// the caches by the end of the call in any case.
inline Copy copy_for([[maybe_unused]] size_t total) {
#if defined(__x86_64__)
  if (total >= (16 << 20) && __builtin_cpu_supports("avx"))
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f") ? stream_lines : stream;
#endif
  return copy;
}

}  // namespace clique
