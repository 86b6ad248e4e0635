#include "gpu/work.h"

#include "gpu/gpu_plan.h"

namespace clique {

Share::Share(const Traits& traits, u32 size, u32 root, const Partition& cuts, u64 length, u32 rank, u32 workers, ArrayTable& table) {
  const RankRange all{0, u16(size)};
  const auto range = [&](Ranks ranks) { return ranks == Ranks::kRoot ? RankRange{u16(root), 1} : all; };
  work.pieces = workers == 1 ? all : RankRange{u16(rank), 1};
  for (u32 piece = 0; piece <= size; ++piece) table.rows[piece].start = cuts.start(piece);
  switch (traits.rows) {
    case Rows::kKept: {
      // Slices are cut at whole tiles where the message is long.
      const u64 grain = length >= u64(workers) * TILE_BYTES ? TILE_BYTES : 256;
      const u64 each = divide_up(length, workers * grain) * grain;
      table.rows[0].start = std::min(rank * each, length), table.rows[1].start = std::min(table.rows[0].start + each, length);
      work.ends[0] = range(traits.gives), work.ends[1] = range(traits.takes), work.pieces = {0, 1};
      break;
    }
    case Rows::kJoined: work.ends[1] = range(traits.takes); break;
    case Rows::kSplit: work.ends[0] = range(traits.gives); break;
    case Rows::kExchanged: work.exchanges = true;
  }
  const bool skips_root = traits.takes == Ranks::kOthers;
  work.skipped = skips_root ? root : kMaxRanks;
  for (u32 side : {0, 1}) work.counts[side] = std::max<u16>(work.ends[side].count, 1) - (side && skips_root);
  if (work.exchanges) bytes = cuts.start(size), work.pieces.first = 0;
  for (u32 piece = work.pieces.first; !work.exchanges && piece < work.pieces.first + work.pieces.count; ++piece) {
    const u64 piece_bytes = table.rows[piece + 1].start - table.rows[piece].start;
    bytes += piece_bytes, tiles += divide_up(piece_bytes, TILE_BYTES);
  }
}

}  // namespace clique
