// How kernels learn where their peers' arrays are, and how they give them back.
//
// When a call ends on a rank's stream, failed or not, no peer can still write that rank's arrays.
// So a block that gives up first waits for the peers that may be at work.
#pragma once

#include "spin.cuh"

namespace clique {

using Moves = MoveArguments<Comm>;

// Waits until the importer has mapped the export. 0 if the clique has failed.
template <class Call>
__device__ __noinline__ u64 await_import(const Call& call, u32 owner, u32 importer, u64 locator) {
  const Comm& comm = call.comm;
  constexpr u64 kLowBits = (1ull << kGenerationShift) - 1;
  const u64 row = (locator & kLowBits) >> kRowShift, offset = locator % (1ull << kRowShift);
  const u64* const answer = call.answers + (importer * comm.size + owner) * ALL_EXPORT_ROWS + row;
  const u32 no_epoch = 0;
  for (SpinTimeout timeout(kForAnImport); !timeout.exhausted(comm, importer, 0, no_epoch);) {
    const u64 seen = load_acquire(answer, false), value = seen & kLowBits;
    if ((seen ^ locator) >> kGenerationShift) continue;
    if (value >= kLeastAddress) return kIsAddress | (value + offset);
    if (value != kCannotMap) continue;
    if (comm.halted()) break;
    comm.abort(importer, "the driver would not map a peer's GPU memory");
    break;
  }
  return 0;
}

// The importer's address for an array, with kIsAddress. 0 if the clique has failed.
template <class Call>
__device__ inline u64 resolve(const Call& call, u32 owner, u32 importer, u64 locator) {
  return locator & kIsAddress ? locator : await_import(call, owner, importer, locator);
}

__device__ __noinline__ void refuse_lengths(const Comm& comm, u32 giver, u32 taker, u64 sent, u64 expected) {
  comm.fail(Failure::MISMATCH, 1ull << giver, [&](Report& report) {
    report.reporter = taker;
    report.theirs.call = comm.tag;
    report.mine.count = expected, report.theirs.count = sent;
  });
}

// Where `giver` leaves the locators of the call that it enters in this epoch. The reader clears them
// with no fence before its last flag, so the next call, which is two epochs on, uses another copy.
__device__ inline Pack* locators(Workspace& reader, u32 epoch, u32 channel, u32 giver) {
  return &reader.locators[epoch >> 1 & 1][channel][giver];
}

// Thread r meets the block of this channel on rank r, and gets that rank's arrays. Several blocks may
// share a channel, of which one `leads`. False, in some thread, if the clique has failed.
__device__ inline bool trade_locators(const Moves& call, u32 epoch, u32 channel, bool leads, u64 (&arrays)[2]) {
  const Comm& comm = call.comm;
  Workspace& mine = comm.space(comm.rank);
  const u32 peer = threadIdx.x;
  if (peer >= comm.size) return peer != blockDim.x - 1 || sound_lately(comm);  // it overlaps the wait
  u64 source = call.table.rows[peer].arrays[0], target = call.table.rows[peer].arrays[1];
  bool sound = true;
  if (peer != comm.rank) {
    const u64 flag = u64(epoch) << 32 | comm.tag;
    sound = !comm.stopped();
    if (__builtin_expect(sound && leads && !(source & target & kIsAddress), false)) {
      source = resolve(call, comm.rank, peer, source), target = resolve(call, comm.rank, peer, target);
      sound = source && target;
    }
    if (sound && leads) {
      store_relaxed(locators(comm.space(peer), epoch, channel, comm.rank), to_pack(source, target));
      // What earlier kernels of the stream wrote on this GPU is visible already, and needs no release.
      store_relaxed(&comm.space(peer).flags[epoch & 1][channel][comm.rank], flag);
      store_relaxed(&mine.lending[channel], 1u);
    }
    for (SpinTimeout timeout; sound;) {
      const Pack theirs = load_relaxed(locators(mine, epoch, channel, peer));
      sound = !comm.stopped();
      const bool came = load_acquire(&mine.flags[epoch & 1][channel][peer], comm.one_gpu) == flag;
      source = half_of(theirs, 0), target = half_of(theirs, 1);
      if (came && source && target) break;
      sound = sound && !timeout.exhausted(comm, peer, epoch, mine.push_epochs[channel]);
    }
    if (call.work.exchanges && sound) {
      const u64 expected = call.table.rows[peer + 1].start - call.table.rows[peer].start;
      sound = target == (kIsAddress | expected);
      if (!sound) refuse_lengths(comm, peer, comm.rank, target & ~kIsAddress, expected);
    }
  }
  arrays[0] = source & ~kIsAddress, arrays[1] = target & ~kIsAddress;
  return sound;
}

// For a block that has given up, in all its threads. SIGSTOP does not stop a kernel, so a peer that
// is at work will finish. One that is lending for longer has died, or was stopped between two
// launches, and its next kernel will find the clique failed.
__device__ __noinline__ void withdraw(const Moves& call, u32 channel) {
  const Comm& comm = call.comm;
  u32* const lending = &comm.space(comm.rank).lending[channel];
  if (!__syncthreads_or(load_relaxed(lending))) return;
  if (threadIdx.x == 0) store_release(lending, 0);
  const u32 peer = threadIdx.x;
  if (peer < comm.size && peer != comm.rank) {
    // A peer says that it is lending and then looks at `stop`, with no fence between them.
    constexpr u64 kInFlightNs = 200'000, kLongestNs = 250'000'000;
    const u64 start = now_ns(), limit_ns = kLongestNs + call.bytes;  // at a byte in a nanosecond
    while (!load_relaxed(&comm.control->halt) && now_ns() - start < limit_ns) {}
    store_release(&comm.space(peer).stop, 1);
    __threadfence_system();
    for (const u64 told = now_ns(); now_ns() - told < kInFlightNs;) {}
    while (load_relaxed(&comm.space(peer).lending[channel]) && now_ns() - start < limit_ns) {}
  }
  __syncthreads();
}

// After `trade_locators` and the moves. When it returns, no peer uses this rank's arrays.
__device__ inline void leave(const Moves& call, u32 epoch, u32 channel, bool sound) {
  const Comm& comm = call.comm;
  Workspace& mine = comm.space(comm.rank);
  if (threadIdx.x < comm.size) store_relaxed(locators(mine, epoch - 1, channel, threadIdx.x), Pack{});
  const Purpose purpose = call.work.ends[1].count ? Purpose::kAfterWrites : Purpose::kAfterReads;
  // Peers would take the flag for proof that this rank has written its part.
  if (!sound || !barrier(comm, purpose, epoch, channel)) return withdraw(call, channel);
  if (threadIdx.x == 0) store_relaxed(&mine.lending[channel], 0u);
}

}  // namespace clique
