// Every collective as pieces that move between the ranks' arrays: see `Work` in `cuda/arguments.cuh`.
#pragma once

#include "calls/call_desc.h"
#include "cuda/arguments.cuh"

namespace clique {

// One worker's share of a call. With one worker, that is rank 0 and it does all.
struct Share {
  // `cuts` are the pieces of the array that is joined or split. A call that keeps its rows moves
  // `length` bytes instead. It fills in the table's starts.
  Share(const Traits& traits, u32 size, u32 root, const Partition& cuts, u64 length, u32 rank, u32 workers, ArrayTable& table);

  Work work{};
  u64 bytes = 0;  // of its pieces together
  u64 tiles = 0;
};

}  // namespace clique
