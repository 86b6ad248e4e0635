// Works on the ranks' own arrays. A move combines some sources and writes the result to some
// targets: in a two-shot all-reduce each rank has one move, from its slice of every input to its
// slice of every output. With one source, a move is a copy.
#include "landing.cuh"
#include "numbers.cuh"
#include "packs.cuh"
#include "spin.cuh"

namespace clique {

using Moves = MoveArguments<Meeting>;

constexpr bool kCopies = CLIQUE_DTYPE == DType::UINT32 && CLIQUE_OP == Op::OR;  // see compiler.py
constexpr u64 kTileBytes = THREADS * PACKS * sizeof(Pack);

__device__ inline void move_tile(const Move& move, u8* const* pointers, u64 tile) {
  const u64 start = tile * kTileBytes + threadIdx.x * sizeof(Pack);
  constexpr u64 step = THREADS * sizeof(Pack);
  u8* const* const targets = pointers + move.sources;
  if (move.aligned && (tile + 1) * kTileBytes <= move.bytes) {
    Pack packs[PACKS];
    combine(move.sources, packs,
            [&](u32 source, u32 pack) { return load_data(pointers[source] + start + pack * step); });
#pragma unroll 1
    for (u32 target = 0; target < move.targets; ++target)
#pragma unroll
      for (u32 pack = 0; pack < PACKS; ++pack)
        store_data(targets[target] + start + pack * step, packs[pack]);
    return;
  }
#pragma unroll 1
  for (u64 at = start; at < start + kTileBytes && at < move.bytes; at += step) {
    Total total;
#pragma unroll 1
    for (u32 source = 0; source < move.sources; ++source)
      total.add(load_partial(pointers[source] + at, move.bytes - at), source == 0);
    const Pack pack = total.finish(move.sources);
#pragma unroll 1
    for (u32 target = 0; target < move.targets; ++target)
      store_partial(targets[target] + at, move.bytes - at, pack);
  }
}

// With one source, a tile alone keeps too few loads in flight.
__device__ inline void copy_two_tiles(const Move& move, u8* const* pointers, u64 tile) {
  const auto at = [&](u32 pack) {
    return (tile + pack / PACKS * gridDim.x) * kTileBytes +
           (pack % PACKS * THREADS + threadIdx.x) * sizeof(Pack);
  };
  Pack packs[2 * PACKS];
#pragma unroll
  for (u32 pack = 0; pack < 2 * PACKS; ++pack) packs[pack] = load_data(pointers[0] + at(pack));
#pragma unroll 1
  for (u32 target = 1; target <= move.targets; ++target)
#pragma unroll
    for (u32 pack = 0; pack < 2 * PACKS; ++pack)
      store_data(pointers[target] + at(pack), packs[pack]);
}

// The tiles of all the moves are dealt round the blocks.
__device__ inline void move_all(const Moves& call) {
  u64 tile = blockIdx.x;
#pragma unroll 1
  for (u32 index = 0; index < call.count; ++index) {
    const Move& move = call.moves[index];
    const u64 tiles = (move.bytes + kTileBytes - 1) / kTileBytes;
    if (kCopies && move.sources == 1 && move.aligned)
#pragma unroll 1
      for (; tile + gridDim.x + 1 < tiles; tile += 2 * gridDim.x)
        copy_two_tiles(move, call.pointers + move.first, tile);
#pragma unroll 1
    for (; tile < tiles; tile += gridDim.x) move_tile(move, call.pointers + move.first, tile);
    tile -= tiles;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
two_shot(const __grid_constant__ Moves call) {
  const u32 epoch = next_barrier_epoch(call.meeting);
  if (barrier<Purpose::kBeforePeerWrites>(call.meeting, epoch)) {
    move_all(call);
    barrier<Purpose::kAfterWrites>(call.meeting, epoch + 1);
  }
  land(call.meeting, call.serial);
}

// For ranks that have met already. At most its last block spins, so it may fill the GPU.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
move(const __grid_constant__ Moves call) {
  const Meeting& meeting = call.meeting;
  meeting.stopped() ? meeting.abandon() : move_all(call);
  if (!call.then_meet || !last_block(meeting)) return;
  // Peers would take the meeting for proof that this rank has written its part.
  const u32 epoch = next_barrier_epoch(meeting, 0);
  if (!meeting.has_abandoned()) barrier<Purpose::kAfterWrites>(meeting, epoch, 0);
  announce(meeting, call.serial);
}

}  // namespace clique
