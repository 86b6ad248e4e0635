// A send or a recv. Both ranks launch this, and whichever kernel starts later copies the data and
// opens both ranks' gates. Neither waits for the other's stream.
//
// GPUs may have no atomics in common. So each kernel says that it has started, fences, and looks at
// the other. If both see each other, the receiver copies.
#include "packs.cuh"
#include "peer_arrays.cuh"

namespace clique {

using Transfer = TransferArguments<Comm>;

constexpr u64 kNothingToCopy = 1;

__device__ inline void enter_phase(const Transfer& call, u32 phase) { store_release(&call.own->state, 4 * call.serial + phase); }

// A replay uses its slot again. False if the clique has failed, so that the gate stays open.
__device__ inline bool clear_for_replay(const Transfer& call) {
  P2pSlot& own = *call.own;
  const u64 state = load_relaxed(&own.state);
  if (call.comm.halted()) return false;
  if (state % 4 != P2pPhase::ABSENT) {
    call.comm.abort(call.comm.rank, "a graph was replayed whose last send or recv had not been waited for");
    return false;
  }
  store_relaxed(&own.awaited, 0ull), store_relaxed(&own.done, 0ull), store_relaxed(&own.unpacked, 0ull);
  return true;
}

// For one thread of the grid.
__device__ inline u64 decide(const Transfer& call) {
  using namespace P2pPhase;
  const Comm& comm = call.comm;
  if (call.captured && !clear_for_replay(call)) return kNothingToCopy;
  const auto stand_by = [&] { return enter_phase(call, WAITING), kNothingToCopy; };
  enter_phase(call, DECIDING);
  __threadfence_system();
  const u64 link = load_relaxed(&call.own->link);
  if (comm.halted() || !link) return stand_by();

  P2pSlot& theirs = call.peers_slots[link % kP2pSlots];
  const auto their_phase = [&] {
    const u64 state = load_acquire(&theirs.state, false);
    return state / 4 == link / kP2pSlots ? u32(state % 4) : u32(ABSENT);
  };
  const u64 locator = load_relaxed(&theirs.locator);
  u32 phase = their_phase();
  if (phase == ABSENT) return stand_by();
  // A receiver then waits too, so that the sender's kernel is done with the slots before they are reused.
  if (!call.sends) store_relaxed(&call.own->state, 4 * call.serial + COPYING);
  const u32 no_epoch = 0;
  for (SpinTimeout timeout(kForAnImport); phase == DECIDING; phase = their_phase())
    if (timeout.exhausted(comm, call.peer, 0, no_epoch)) return stand_by();
  if (phase != WAITING) return stand_by();
  if (call.sends) store_relaxed(&call.own->state, 4 * call.serial + COPYING);
  call.scratch->partner = &theirs;
  const u64 address = resolve(call, call.peer, comm.rank, locator);
  return address ? address : stand_by();
}

__device__ inline void copy_tiles(const u8* from, u8* to, u64 bytes) {
  constexpr u32 kPacks = TRANSFER_TILE_BYTES / THREADS / sizeof(Pack);
  constexpr u64 step = THREADS * sizeof(Pack);
  const u64 stride = u64(gridDim.x) * TRANSFER_TILE_BYTES;
  u64 at = u64(blockIdx.x) * TRANSFER_TILE_BYTES + threadIdx.x * sizeof(Pack);
  if (aligned(from, sizeof(Pack)) && aligned(to, sizeof(Pack)))
    for (; at + (kPacks - 1) * step + sizeof(Pack) <= bytes; at += stride) {
      Pack packs[kPacks];
#pragma unroll
      for (u32 pack = 0; pack < kPacks; ++pack) packs[pack] = load_data(from + at + pack * step);
#pragma unroll
      for (u32 pack = 0; pack < kPacks; ++pack) store_data(to + at + pack * step, packs[pack]);
    }
  for (; at < bytes; at += stride)
#pragma unroll 1
    for (u64 own = at; own < at + kPacks * step && own < bytes; own += step)
      store_partial(to + own, bytes - own, load_partial(from + own, bytes - own));
}

extern "C" __global__ void __launch_bounds__(THREADS) transfer(const __grid_constant__ Transfer call) {
  __shared__ u64 verdict;
  TransferScratch& scratch = *call.scratch;
  if (threadIdx.x == 0) {
    // The block that decides is the first to run, so the others wait for none that has yet to start.
    if (gridDim.x == 1 || count_round(&scratch.started, gridDim.x) == 0) store_release(&scratch.verdict, decide(call), true);
    while (!(verdict = load_acquire(&scratch.verdict, true))) {}
  }
  __syncthreads();
  const bool copies = verdict & kIsAddress;
  u8* const theirs = reinterpret_cast<u8*>(verdict & ~kIsAddress);
  if (copies) call.sends ? copy_tiles(call.array, theirs, call.bytes) : copy_tiles(theirs, call.array, call.bytes);
  __syncthreads();
  if (threadIdx.x || count_round(&scratch.finished, gridDim.x) != gridDim.x - 1) return;

  scratch.verdict = 0;
  if (copies) {
    P2pSlot& partner = *load_relaxed(&scratch.partner);
    const u64 serial = load_relaxed(&call.own->link) / kP2pSlots;
    store_relaxed(&partner.state, 4 * serial + P2pPhase::ABSENT);
    store_relaxed(&call.own->state, 4 * call.serial + P2pPhase::ABSENT);
    __threadfence_system();
    store_relaxed(&partner.done, serial), store_relaxed(&call.own->done, call.serial);
  }
  store_release(&call.own->ended, call.serial);
}

}  // namespace clique
