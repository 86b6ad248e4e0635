// The arrays that failed calls have left half overwritten. Each is filled with a mark of its own,
// and `_calls/torn_inputs.py` refuses an input that still has it. The GIL guards the list.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <random>
#include <utility>
#include <vector>

#include "layout.h"

namespace clique {

struct Torn {
  u64 start, end;  // what is left to refuse
  u64 origin;      // where the mark was first written
  std::array<u16, 32> mark;  // random, and NaN in every floating-point type

  void fill() const {
    for (u64 at = start; at < end; at += sizeof mark)
      std::memcpy(reinterpret_cast<void*>(at), mark.data(), std::min<u64>(end - at, sizeof mark));
  }
};

class TornArrays {
 public:
  static Torn add(u64 start, u64 end) {
    while (all_.size() >= kMost) all_.pop_front();
    Torn& torn = all_.emplace_back(Torn{start, end, start, {}});
    std::random_device entropy;
    for (u16& word : torn.mark) word = 0x7ff8 + entropy() % 7;  // 0x7fff is CUDA's own NaN
    return torn;
  }

  static std::vector<Torn> find(u64 start, u64 end) {
    std::vector<Torn> found;
    for (const Torn& torn : all_)
      if (std::max(start, torn.start) < std::min(end, torn.end)) found.push_back(torn);
    return found;
  }

  // Takes a range out of the array that starts at `origin`.
  static void forget(u64 origin, u64 start, u64 end) {
    for (Torn torn : std::exchange(all_, {})) {
      const u64 last = torn.end;
      if (torn.origin == origin) {
        torn.end = std::min(last, start);
        if (torn.start < torn.end) all_.push_back(torn);
        torn.start = std::max(torn.start, end), torn.end = last;
      }
      if (torn.start < torn.end) all_.push_back(torn);
    }
  }

  static bool any() { return !all_.empty(); }

 private:
  static constexpr size_t kMost = 256;
  static inline std::deque<Torn> all_;
};

}  // namespace clique
