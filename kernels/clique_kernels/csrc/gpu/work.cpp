#include "gpu/work.h"

#include "gpu/gpu_plan.h"

namespace clique {

Share::Share(const Traits& traits, u32 size, u32 root, const Partition& cuts, u64 length, u32 rank, u32 workers, u64* starts) {
  const RankRange all{0, u16(size)}, own{};
  const auto range = [&](Ranks ranks) { return ranks == Ranks::kRoot ? RankRange{u16(root), 1} : all; };
  const RankRange pieces = workers == 1 ? all : RankRange{u16(rank), 1};
  for (u32 piece = 0; piece <= size; ++piece) starts[piece] = cuts.start(piece);
  switch (traits.rows) {
    case Rows::kKept: {
      // Slices are cut at whole tiles where the message is long.
      const u64 grain = length >= u64(workers) * TILE_BYTES ? TILE_BYTES : 256;
      const u64 each = divide_up(length, workers * grain) * grain;
      starts[0] = std::min(rank * each, length), starts[1] = std::min(starts[0] + each, length);
      work = {range(traits.gives), range(traits.takes), {0, 1}, false};
      break;
    }
    case Rows::kJoined: work = {own, range(traits.takes), pieces, false}; break;
    case Rows::kSplit: work = {range(traits.gives), own, pieces, false}; break;
    case Rows::kExchanged: work = {own, {u16(rank), 1}, all, true};
  }
  for (u32 piece = work.pieces.first; piece < work.pieces.first + work.pieces.count; ++piece) {
    const u64 piece_bytes = starts[piece + 1] - starts[piece];
    bytes += piece_bytes, tiles += divide_up(piece_bytes, TILE_BYTES);
  }
}

}  // namespace clique
