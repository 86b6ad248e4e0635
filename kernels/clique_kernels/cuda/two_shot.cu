// Works on the ranks' own arrays. A move combines some sources and writes the result to some
// targets: in a two-shot all-reduce each rank has one move, from its slice of every input to its
// slice of every output. With one source, a move is a copy.
#include "landing.cuh"
#include "numbers.cuh"
#include "packs.cuh"
#include "peer_arrays.cuh"

namespace clique {

constexpr bool kCopies = CLIQUE_DTYPE == DType::UINT32 && CLIQUE_OP == Op::OR;  // see compiler.py
constexpr u64 kTileBytes = THREADS * PACKS * sizeof(Pack);

// One piece of some ranks' arrays.
struct Ends {
  __device__ Ends(const u64* all, RankRange ranks, u32 piece, u64 start)
      : arrays(all + (ranks.count ? ranks.first : piece)), count(max(ranks.count, 1)), offset(ranks.count ? start : 0) {}

  __device__ u8* operator[](u32 index) const { return reinterpret_cast<u8*>(arrays[index] + offset); }

  // `visit` gets each that takes part.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 1
    for (u32 index = 0; index < count; ++index)
      if (const u64 array = arrays[index]) visit(reinterpret_cast<u8*>(array + offset));
  }

  // The whole warp calls it.
  __device__ bool are_aligned() const {
    u32 bits = offset;
    for (u32 index = threadIdx.x % kWarp; index < count; index += kWarp) bits |= arrays[index];
    return !__any_sync(kWholeWarp, bits % sizeof(Pack));
  }

  const u64* arrays;
  u32 count;
  u64 offset;
};

struct Move {
  Ends sources, targets;
  u64 bytes;
  bool aligned;  // all of them, to a pack
};

__device__ inline void move_tile(const Move& move, u64 tile) {
  const u64 start = tile * kTileBytes + threadIdx.x * sizeof(Pack);
  constexpr u64 step = THREADS * sizeof(Pack);
  if (move.aligned && (tile + 1) * kTileBytes <= move.bytes) {
    Pack packs[PACKS];
    combine(move.sources.count, packs,
            [&](u32 source, u32 pack) { return load_data(move.sources[source] + start + pack * step); });
    return move.targets.for_each([&](u8* target) {
#pragma unroll
      for (u32 pack = 0; pack < PACKS; ++pack) store_data(target + start + pack * step, packs[pack]);
    });
  }
#pragma unroll 1
  for (u64 at = start; at < start + kTileBytes && at < move.bytes; at += step) {
    Total total;
#pragma unroll 1
    for (u32 source = 0; source < move.sources.count; ++source)
      total.add(load_partial(move.sources[source] + at, move.bytes - at), source == 0);
    const Pack pack = total.finish(move.sources.count);
    move.targets.for_each([&](u8* target) { store_partial(target + at, move.bytes - at, pack); });
  }
}

// With one source, a tile alone keeps too few loads in flight.
__device__ inline void copy_two_tiles(const Move& move, u64 tile) {
  const auto at = [&](u32 pack) {
    return (tile + pack / PACKS * gridDim.x) * kTileBytes +
           (pack % PACKS * THREADS + threadIdx.x) * sizeof(Pack);
  };
  Pack packs[2 * PACKS];
#pragma unroll
  for (u32 pack = 0; pack < 2 * PACKS; ++pack) packs[pack] = load_data(move.sources[0] + at(pack));
  move.targets.for_each([&](u8* target) {
#pragma unroll
    for (u32 pack = 0; pack < 2 * PACKS; ++pack) store_data(target + at(pack), packs[pack]);
  });
}

// The tiles of all the pieces are dealt round the blocks, and this block's first is `tile`. Returns
// its next. Each rank starts with its own piece and goes round, so that no link serves all at once.
__device__ inline u64 move_pieces(const Moves& call, const u64 (&arrays)[2][kMaxRanks], const u64* starts, u64 tile) {
  const Work& work = call.work;
#pragma unroll 1
  for (u32 turn = 0; turn < work.pieces.count; ++turn) {
    const u32 ahead = work.pieces.count > 1 ? call.meeting.rank + turn : 0;
    const u32 piece = work.pieces.first + (ahead < work.pieces.count ? ahead : ahead - work.pieces.count);
    const u64 start = starts[piece], bytes = starts[piece + 1] - start, tiles = (bytes + kTileBytes - 1) / kTileBytes;
    if (tile < tiles) {
      const Ends sources(arrays[0], work.sources, piece, start), targets(arrays[1], work.targets, piece, start);
      const Move move{sources, targets, bytes, sources.are_aligned() && targets.are_aligned()};
      if (kCopies && sources.count == 1 && move.aligned)
#pragma unroll 1
        for (; tile + gridDim.x + 1 < tiles; tile += 2 * gridDim.x) copy_two_tiles(move, tile);
#pragma unroll 1
      for (; tile < tiles; tile += gridDim.x) move_tile(move, tile);
    }
    tile -= tiles;
  }
  return tile;
}

// Where ranks have the same grid, each block meets its own counterparts. Otherwise all the blocks
// share seat 0, as the kernels around a `move` do, and a peer may be running either.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
two_shot(const __grid_constant__ Moves call) {
  __shared__ u64 arrays[2][kMaxRanks];
  const Meeting& meeting = call.meeting;
  const u32 seat = call.same_grids ? blockIdx.x : 0, epoch = next_barrier_epoch(meeting, seat);
  bool sound = trade_locators(call, epoch, seat, seat == blockIdx.x, arrays);
  if (sound) move_pieces(call, arrays, call.table.starts, blockIdx.x);
  if (!call.same_grids) {
    if (!last_block(meeting)) return;
    if (gridDim.x > 1) sound = !meeting.has_abandoned();
  }
  leave(call, epoch + 1, seat, sound);
  call.same_grids ? land(meeting, call.serial) : announce(meeting, call.serial);
}

// For ranks that have met already. At most its last block spins, so it may fill the GPU.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
move(const __grid_constant__ Moves call) {
  __shared__ ArrayTable table;
  const Meeting& meeting = call.meeting;
  u64 tile = blockIdx.x;
#pragma unroll 1
  for (u32 index = 0; index < max(call.tables, 1); ++index) {
    const ArrayTable& given = call.tables ? meeting.space(meeting.rank).tables[index] : call.table;
    const u32 side = threadIdx.x / kMaxRanks, rank = threadIdx.x % kMaxRanks;
    if (index) __syncthreads();
    if (side < 2 && rank < meeting.size) table.arrays[side][rank] = given.arrays[side][rank];
    if (const u32 piece = threadIdx.x - 2 * kMaxRanks; piece <= meeting.size) table.starts[piece] = given.starts[piece];
    // This rank may have been stopped since it met the peers, who have then given up.
    const bool looks = call.tables && threadIdx.x == THREADS - 1;
    if (!__syncthreads_and(!looks || sound_lately(meeting))) {
      meeting.abandon();
      break;
    }
    tile = move_pieces(call, table.arrays, table.starts, tile);
  }
  if (!call.spins || !last_block(meeting)) return;
  leave(call, next_barrier_epoch(meeting, 0), 0, !meeting.has_abandoned());
  announce(meeting, call.serial);
}

}  // namespace clique
