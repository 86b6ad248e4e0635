// Every collective as a list of transfers between the ranks' arrays.
#pragma once

#include <span>
#include <vector>

#include "layout.h"

namespace clique {

// One piece of the source or the target of each of some ranks.
struct Ends {
  u64 ranks;  // a bit mask
  u64 offset = 0;
  u32 piece = 0;  // its index in those arrays, and so its place in their staging
};

// The sources, combined in rank order, go to every target.
struct Transfer {
  static constexpr u32 kShared = ~0u;

  // The start and length of a worker's part of `length` bytes.
  std::pair<u64, u64> part(u64 length, u32 rank, u32 workers) const;

  Ends ends[2];  // sources, and targets
  u64 bytes;
  u32 worker;  // where every rank works: the one to do this, or kShared
};

struct Schedule {
  // `lengths` are a call's pieces in bytes; for all_to_all, every rank's `sends` in turn.
  void assign(u8 collective, u32 size, u32 root, std::span<const u64> lengths);

  std::vector<Transfer> transfers;
  u64 bytes, longest;  // of all the transfers, and of one
  u64 ranks[2];        // whose source, and whose target, is in use
  u32 pieces;          // the most that any array is cut into
};

}  // namespace clique
