#pragma once

#include <span>

#include "layout.h"

namespace clique {

inline u64 mix(u64 hash, u64 value) { return (hash ^ hash >> 29 ^ (value + 1)) * 0x9e3779b97f4a7c15ull; }

// The shape of a row in one word, for a signature. If the lengths fit, they are there in order, 7
// bits to a byte, and `_calls/failure_report.py` reads them. Otherwise the top bit is set, beside a hash.
template <class Length>
u64 row_code(std::span<const Length> lengths) {
  u64 code = 0, hash = 0;
  int shift = 0;
  for (const Length length : lengths) {
    hash = mix(hash, length);
    for (u64 rest = length + 1; rest; rest >>= 7, shift += 8)
      if (shift < 64) code |= (rest % 128 + (rest >= 128 ? 128 : 0)) << shift;
  }
  return shift <= 64 ? code : hash | 1ull << 63;
}

}  // namespace clique
