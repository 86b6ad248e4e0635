// Works on the ranks' own arrays. A move combines some sources and writes the result to some
// targets: in a two-shot all-reduce each rank has one move, from its slice of every input to its
// slice of every output. With one source, a move is a copy.
#include "completion.cuh"
#include "numbers.cuh"
#include "packs.cuh"
#include "peer_arrays.cuh"

namespace clique {

constexpr bool kCopies = CLIQUE_DTYPE == DType::UINT32 && CLIQUE_OP == Op::OR;  // see compiler.py
constexpr u64 kTileBytes = THREADS * PACKS * sizeof(Pack);

// The block's few threads that know the ranks' arrays prepare this, so that all the others have
// little to do before their first load. An all_to_all has a move for each giver, and any other
// piece is one move.
struct MoveList {
  struct Move {
    u64 bytes;
    bool aligned;  // all its ends, to a pack
  } moves[kMaxRanks];
  u8* ends[2][kMaxRanks];  // the sources and the targets, from a move's index on
};

// Thread r lists rank r's arrays. All that does not depend on them is done before it waits for them.
class Lister {
 public:
  // `table` gives the pieces.
  __device__ Lister(const Moves& call, const ArrayTable& table, u32 piece, MoveList& list) : list_(list) {
    const Work& work = call.work;
    const u32 rank = threadIdx.x, own = call.comm.rank;
    if (rank >= call.comm.size) return;
    const u64 start = table.rows[work.exchanges ? rank : piece].start;
    const u64 bytes = table.rows[(work.exchanges ? rank : piece) + 1].start - start;
    if (work.exchanges) {
      // Each rank starts with its own piece and goes round, so that no link serves all at once.
      indices_[0] = move_ = rank >= own ? rank - own : rank + call.comm.size - own;
      list.ends[1][move_] = reinterpret_cast<u8*>(bits_ = table.rows[own].arrays[1] % kIsAddress + start);
    } else {
#pragma unroll
      for (u32 side = 0; side < 2; ++side) {
        const RankRange ranks = work.ends[side];
        const u32 index = rank - (ranks.count ? ranks.first : piece) - (side && rank > work.skipped);
        if (index < work.counts[side] && !(side && rank == work.skipped)) indices_[side] = index;
        offsets_[side] = ranks.count ? start : 0;
      }
    }
    if (work.exchanges || rank == 0) list.moves[move_] = {bytes, true};
  }

  // Returns whether all threads are `sound`.
  __device__ bool finish(const u64 (&arrays)[2], bool sound) {
#pragma unroll
    for (u32 side = 0; side < 2; ++side)
      if (const u64 end = arrays[side] + offsets_[side]; indices_[side] != kNone)
        list_.ends[side][indices_[side]] = reinterpret_cast<u8*>(end), bits_ |= end;
    if (!__syncthreads_or(!sound || bits_ % sizeof(Pack))) return true;
    if (bits_ % sizeof(Pack)) list_.moves[move_].aligned = false;
    return __syncthreads_and(sound);
  }

 private:
  static constexpr u32 kNone = ~0u;

  MoveList& list_;
  u32 move_ = 0, indices_[2] = {kNone, kNone};
  u64 offsets_[2] = {}, bits_ = 0;
};

struct Move {
  u8* const *sources, *const *targets;
  u32 source_count, target_count;
  u64 bytes;
  bool aligned;
};

__device__ inline void move_tile(const Move& move, u64 tile) {
  const u64 start = tile * kTileBytes + threadIdx.x * sizeof(Pack);
  constexpr u64 step = THREADS * sizeof(Pack);
  if (move.aligned && (tile + 1) * kTileBytes <= move.bytes) {
    Pack packs[PACKS];
    const u8* source;
    combine(move.source_count, packs, [&](u32 index, u32 pack) {
      if (!pack) source = move.sources[index] + start;
      return load_data(source + pack * step);
    });
#pragma unroll 1
    for (u32 index = 0; index < move.target_count; ++index) {
      u8* const target = move.targets[index] + start;
#pragma unroll
      for (u32 pack = 0; pack < PACKS; ++pack) store_data(target + pack * step, packs[pack]);
    }
    return;
  }
#pragma unroll 1
  for (u64 at = start; at < start + kTileBytes && at < move.bytes; at += step) {
    Total total;
#pragma unroll 1
    for (u32 index = 0; index < move.source_count; ++index)
      total.add(load_partial(move.sources[index] + at, move.bytes - at), index == 0);
    const Pack pack = total.finish(move.source_count);
#pragma unroll 1
    for (u32 index = 0; index < move.target_count; ++index) store_partial(move.targets[index] + at, move.bytes - at, pack);
  }
}

// With one source, a tile alone keeps too few loads in flight.
__device__ inline void copy_two_tiles(const Move& move, u64 tile) {
  const auto at = [&](u32 pack) {
    return (tile + pack / PACKS * gridDim.x) * kTileBytes +
           (pack % PACKS * THREADS + threadIdx.x) * sizeof(Pack);
  };
  Pack packs[2 * PACKS];
  const u8* const source = move.sources[0];
#pragma unroll
  for (u32 pack = 0; pack < 2 * PACKS; ++pack) packs[pack] = load_data(source + at(pack));
#pragma unroll 1
  for (u32 index = 0; index < move.target_count; ++index) {
    u8* const target = move.targets[index];
#pragma unroll
    for (u32 pack = 0; pack < 2 * PACKS; ++pack) store_data(target + at(pack), packs[pack]);
  }
}

// The tiles of all the moves are dealt round the blocks, and this block's first is `tile`. Returns
// its next.
__device__ inline u64 move_all(const Moves& call, const MoveList& list, u64 tile) {
  u32 index = 0;
#pragma unroll 1
  do {
    const Move move{list.ends[0] + index, list.ends[1] + index,    call.work.counts[0],
                    call.work.counts[1],  list.moves[index].bytes, list.moves[index].aligned};
    const u64 tiles = (move.bytes + kTileBytes - 1) / kTileBytes;
    if (kCopies && move.source_count == 1 && move.aligned)
#pragma unroll 1
      for (; tile + gridDim.x + 1 < tiles; tile += 2 * gridDim.x) copy_two_tiles(move, tile);
#pragma unroll 1
    for (; tile < tiles; tile += gridDim.x) move_tile(move, tile);
    tile -= tiles;
  } while (call.work.exchanges && ++index < call.comm.size);
  return tile;
}

// Where ranks have the same grid, each block meets its own counterparts. In an all_to_all they may
// not. So all the blocks share channel 0, as the kernels around a `move` do, and a peer may run either.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
two_shot(const __grid_constant__ Moves call) {
  __shared__ MoveList list;
  const Comm& comm = call.comm;
  Lister lister(call, call.table, call.work.pieces.first, list);
  await_previous_kernel();
  const u32 channel = call.work.exchanges ? 0 : blockIdx.x, epoch = next_barrier_epoch(comm, channel);
  u64 arrays[2] = {};
  bool sound = lister.finish(arrays, trade_locators(call, epoch, channel, channel == blockIdx.x, arrays));
  if (sound) {
    if (threadIdx.x == THREADS - 1) comm.begin();
    move_all(call, list, blockIdx.x);
  } else {
    comm.abandon();
  }
  if (!call.work.exchanges || last_reader(comm, sound)) leave(call, epoch + 1, channel, sound);
  complete(comm, call.serial);
}

// For ranks that have met already. At most its last block spins, so it may fill the GPU.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
move(const __grid_constant__ Moves call) {
  __shared__ MoveList list;
  const Comm& comm = call.comm;
  const Work& work = call.work;
  u64 tile = blockIdx.x;
  await_previous_kernel();
#pragma unroll 1
  for (u32 turn = 0; turn < work.pieces.count; ++turn) {
    const ArrayTable& table = call.is_met ? comm.space(comm.rank).tables[work.exchanges ? turn : 0] : call.table;
    u64 arrays[2] = {};
    bool sound = true;
    if (threadIdx.x < comm.size) arrays[0] = table.rows[threadIdx.x].arrays[0], arrays[1] = table.rows[threadIdx.x].arrays[1];
    // This rank may have been stopped since it met the peers. Those that spin have then said so.
    else if (threadIdx.x == THREADS - 1 && call.is_met) sound = call.spins ? !comm.stopped() : sound_lately(comm);
    if (turn) __syncthreads();
    if (!Lister(call, table, work.pieces.first + turn, list).finish(arrays, sound)) {
      comm.abandon();
      break;
    }
    tile = move_all(call, list, tile);
  }
  if (!call.spins || !last_block(comm)) return;
  leave(call, next_barrier_epoch(comm, 0), 0, !comm.has_abandoned());
  announce(comm, call.serial);
}

}  // namespace clique
