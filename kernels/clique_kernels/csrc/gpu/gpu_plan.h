// How a call runs on the GPU. `_gpu/plan.py` fills the table from what all ranks share.
#pragma once

#include <algorithm>
#include <vector>

#include "layout.h"
#include "shapes.h"

namespace clique {

enum class Algorithm {
  kPush,
  kOneShot,
  kTwoShot,  // meets and moves in one kernel
  kMove,     // between two barriers
  kPushNorm
};

inline u64 divide_up(u64 whole, u64 part) { return (whole + part - 1) / part; }

// Of a block that has a thread for each pack.
inline u32 row_threads(u64 bytes) { return std::min<u64>(divide_up(bytes, 32 * PACK_BYTES) * 32, MOST_THREADS); }

struct GpuPlan {
  // `bytes` is the length of all the call's pieces together. Ranks may differ on it, and so between
  // the last two algorithms, only in an all_to_all.
  Algorithm algorithm(u8 collective, u64 bytes, bool captured) const {
    if (!spins[captured] || bytes > two_shot_bytes) return Algorithm::kMove;
    const bool all_reduces = collective == Collective::ALL_REDUCE || collective == Collective::ALL_REDUCE_NORM;
    if (!all_reduces || bytes > std::max(push_bytes, one_shot_bytes)) return Algorithm::kTwoShot;
    return bytes <= push_bytes ? Algorithm::kPush : Algorithm::kOneShot;
  }

  // The grid for a message. For a kernel that spins it is the same on every rank.
  u32 blocks(Algorithm algorithm, u64 bytes) const {
    if (algorithm == Algorithm::kPush) return std::clamp<u64>(divide_up(bytes, push_block_bytes), 1, push_blocks);
    if (algorithm == Algorithm::kOneShot) return std::min<u64>(divide_up(bytes, THREADS * PACK_BYTES), spin_blocks);
    const u64 most = algorithm == Algorithm::kTwoShot ? spin_blocks : 1 << 16;
    return std::clamp<u64>(divide_up(bytes, TILE_BYTES), 1, most);
  }

  // Whether an all_reduce_norm is one kernel. Blocks that took several rows in turn were slower than two.
  bool fuses(u64 rows, u64 row_bytes, bool captured) const {
    return spins[captured] && rows <= push_blocks && row_bytes <= MOST_THREADS * PACK_BYTES && rows * row_bytes <= fused_bytes;
  }

  // Each of its rows then takes a cluster of 2^split blocks.
  u32 split(u64 rows, u64 row_bytes) const {
    u32 split = 0;
    while (2u << split <= cluster_blocks && rows << split <= push_blocks / 2 && row_bytes >> split > push_block_bytes) ++split;
    return split;
  }

  // The grid of a move whose last block meets the peers.
  u32 move_grid(u64 bytes) const {
    const u32 tiles = blocks(Algorithm::kMove, bytes);
    return std::min(tiles, tiles >= 8 * move_blocks ? long_move_blocks : move_blocks);
  }

  bool spins[2];  // eagerly, and in a graph. Otherwise rank 0 works for all
  u64 push_bytes, one_shot_bytes, two_shot_bytes, fused_bytes;  // the most for each
  u32 push_blocks, push_block_bytes;  // a push has the most blocks before it has longer ones
  u32 cluster_blocks;                 // the most
  u32 spin_blocks, move_blocks, long_move_blocks;
  std::vector<u64> groups;  // for each rank, those in its CUDA context, as a bit mask
};

}  // namespace clique
