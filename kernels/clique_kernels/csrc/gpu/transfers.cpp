#include "gpu/transfers.h"

#include "core/block.h"
#include "gpu/gpu_plan.h"

namespace clique {

// Slices are cut at whole tiles where the message is long.
std::pair<u64, u64> Transfer::part(u64 length, u32 rank, u32 workers) const {
  if (rank >= workers) return {0, 0};
  if (worker != kShared) return {0, worker % workers == rank ? length : 0};
  const u64 grain = length >= u64(workers) * TILE_BYTES ? TILE_BYTES : 256;
  const u64 each = divide_up(length, workers * grain) * grain, start = std::min(rank * each, length);
  return {start, std::min(each, length - start)};
}

void Schedule::assign(u8 collective, u32 size, u32 root, std::span<const u64> lengths) {
  using namespace Collective;
  const u64 all = ~0ull >> (64 - size);
  transfers.clear();
  pieces = lengths.size() > 1 ? size : 1;
  if (collective == ALL_TO_ALL) {
    // Each rank starts with its own piece and goes round, so that no rank's link serves all at once.
    transfers.resize(size * size);
    u64 filled[kMaxRanks] = {};
    for (u32 giver = 0; giver < size; ++giver) {
      u64 start = 0;
      for (u32 taker = 0; taker < size; ++taker) {
        const u64 length = lengths[giver * size + taker];
        transfers[(giver + size - taker) % size * size + taker] = {
            {{bit(giver), start, taker}, {bit(taker), filled[taker], giver}}, length, taker};
        start += length, filled[taker] += length;
      }
    }
  } else if (collective == BROADCAST) {
    transfers.push_back({{{bit(root)}, {all & ~bit(root)}}, lengths[0], Transfer::kShared});
  } else if (collective == ALL_REDUCE || collective == REDUCE) {
    transfers.push_back({{{all}, {collective == REDUCE ? bit(root) : all}}, lengths[0], Transfer::kShared});
  } else {
    const bool joins = collective == GATHER || collective == ALL_GATHER;
    u64 start = 0;
    for (u32 rank = 0; rank < lengths.size(); start += lengths[rank++]) {
      const Ends own{bit(rank)}, cut{collective == GATHER || collective == SCATTER ? bit(root) : all, start, rank};
      transfers.push_back({{joins ? own : cut, joins ? cut : own}, lengths[rank], rank});
    }
  }
  std::erase_if(transfers, [](const Transfer& each) { return !each.bytes || !each.ends[1].ranks; });
  bytes = longest = ranks[0] = ranks[1] = 0;
  for (const Transfer& each : transfers) {
    bytes += each.bytes, longest = std::max(longest, each.bytes);
    ranks[0] |= each.ends[0].ranks, ranks[1] |= each.ends[1].ranks;
  }
}

}  // namespace clique
