// The clock of every timeout. It stands still while the process is suspended, so that a job that
// is stopped as a whole blames nobody when it resumes.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/atomics.h"

namespace clique {

// A longer gap between two readings is a suspension. Whoever waits must read the clock more often,
// as the watchdog does for all threads.
constexpr u64 kLongestTickNs = 50'000'000;

inline u64 awake_ns() {
  static std::atomic<u64> last_reading = 0, awake = 0;
  const u64 now = now_ns();
  for (u64 last = last_reading; last < now;)
    if (last_reading.compare_exchange_weak(last, now)) return awake += std::min(now - last, kLongestTickNs);
  return awake;
}

}  // namespace clique
