// Spins that end, whatever the peers do.
#pragma once

#include "meeting.cuh"

namespace clique {

// The host's watchdog goes first, since it can name both calls and follow a chain of waits. The
// kernels report what it cannot see: replays, and peers whose streams are late.
constexpr u64 kHostsHeadStartNs = 30'000'000;

// In the place of a seat: a wait for a peer's import thread.
constexpr u32 kForAnImport = ~0u;

// A block waits in a seat: the flags and epochs of one index, which is usually its own.
// Seat 0 is part of every call, so the sum of its two epochs numbers the waits alike on all
// ranks, whichever algorithms they take. Ranks stuck in one round with different tags have
// made different calls.
//
// SIGSTOP does not stop a kernel, so the timeout goes by the host's clock, which it does stop. That
// clock read `since_ms` early in the wait, or has not been read yet if this is 0.
__device__ __noinline__ bool hopeless(const Meeting& meeting, u32 seat, u32 peer, u32 round,
                                      u64 spun_ns, u32 since_ms, bool* seen_gone) {
  if (meeting.halted()) return true;
  const u64 mine = u64(round) << 32 | meeting.tag;
  if (seat == 0) {
    store_relaxed(&meeting.block(meeting.rank).stuck, mine);
    store_relaxed(&meeting.block(meeting.rank).spun_ms, u32(spun_ns / 1'000'000));
    const u64 theirs = load_relaxed(&meeting.block(peer).stuck);
    if (theirs && theirs >> 32 == round && theirs != mine && spun_ns > kHostsHeadStartNs) {
      meeting.mismatch(peer, u32(theirs));
      return true;
    }
  }
  // The peer may have signalled just before it left, so the flag is read again in between.
  if (*seen_gone) {
    meeting.fail(Failure::LOST, 1ull << peer);
    return true;
  }
  *seen_gone = load_relaxed(&meeting.block(peer).state) >= State::LEFT;

  if (!since_ms) return false;
  // A rank that waits for an import would be taken for late. Seat 0 can name all the absent ranks.
  const u64 head_start_ns = seat == kForAnImport ? 0 : kHostsHeadStartNs + (seat ? 50'000'000 : 0);
  constexpr u64 kLongestSuspensionNs = 24 * 3600 * 1'000'000'000ull;
  const RankBlock& own = meeting.block(meeting.rank);
  const u64 limit_ns = load_relaxed(&own.timeout_ns) + head_start_ns;
  if (spun_ns < limit_ns) return false;
  const u64 waited_ns = u64(load_relaxed(&own.awake_ms) - since_ms) * 1'000'000;
  if (waited_ns < limit_ns && spun_ns < limit_ns + kLongestSuspensionNs) return false;
  u64 absent = 1ull << peer;
#pragma unroll 1
  for (u32 rank = 0; seat == 0 && rank < meeting.size; ++rank)
    if (load_relaxed(&meeting.block(rank).stuck) != mine) absent |= 1ull << rank;
  meeting.fail(Failure::TIMEOUT, absent, [&](Report& report) { report.waited_ns = waited_ns; });
  return true;
}

// One thread's wait. A short one never looks at the control block. In a long one the first warp
// of the grid looks often and the others rarely, in case that warp has finished.
class Patience {
 public:
  __device__ explicit Patience(u32 seat = blockIdx.x) : seat_(seat) {}

  // `epoch` is the one waited for; `other_epoch` is this seat's epoch of the other kind.
  __device__ bool exhausted(const Meeting& meeting, u32 peer, u32 epoch, const u32& other_epoch) {
    if (++polls_ % 512 != 128) return false;
    if (meeting.stopped()) return true;
    const u64 now = now_ns();
    if (!start_ns_ || now < start_ns_) start_ns_ = looked_ns_ = now;
    if ((seat_ || threadIdx.x >= warpSize) && now - looked_ns_ < 10'000'000) return false;
    looked_ns_ = now;
    if (!since_ms_ && now - start_ns_ > 10'000'000)
      since_ms_ = load_relaxed(&meeting.block(meeting.rank).awake_ms);
    bool seen_gone = gone_ == peer;
    const u32 round = epoch + other_epoch;
    const bool over = hopeless(meeting, seat_, peer, round, now - start_ns_, since_ms_, &seen_gone);
    if (seen_gone) gone_ = peer;
    return over;
  }

 private:
  u32 seat_, polls_ = 0, gone_ = kMaxRanks, since_ms_ = 0;
  u64 start_ns_ = 0, looked_ns_ = 0;
};

// Whether the clique was sound a moment ago. Reads of the failure record queue up, across all
// ranks, so one thread looks for all and its answer serves the kernels that follow closely.
__device__ inline bool sound_lately(const Meeting& meeting) {
  constexpr u64 kLastsNs = 1'000'000, kLooking = ~0ull, kHalted = kLooking - 1;
  u64* const looked = &meeting.space(meeting.rank).looked_ns;
  const bool stopped = meeting.stopped();
  u64 seen = load_relaxed(looked);
  if (seen < kHalted && now_ns() - seen > kLastsNs) {
    const bool first = atomicCAS(looked, seen, kLooking) == seen;
    if (first) store_relaxed(looked, meeting.halted() ? kHalted : now_ns());
    seen = kLooking;
  }
  while (seen == kLooking) seen = load_relaxed(looked);  // the thread that looks waits for nobody
  return !stopped && seen != kHalted;
}

enum class Purpose {
  kAfterWrites,      // peers will read what this block has written
  kBeforePeerWrites  // this block has written nothing, and goes on to write peers' arrays
};

// Meets the block in this seat on every rank. False, in all threads, if the clique has failed.
// Flags are compared for equality, so epochs may wrap.
template <Purpose purpose>
__device__ inline bool barrier(const Meeting& meeting, u32 epoch, u32 seat = blockIdx.x) {
  Workspace& mine = meeting.space(meeting.rank);
  const u32 peer = threadIdx.x;
  bool sound = true;
  if (purpose == Purpose::kAfterWrites) __syncthreads();
  if (peer < meeting.size && peer != meeting.rank) {
    const u64 word = u64(epoch) << 32 | meeting.tag;
    u64* const theirs = &meeting.space(peer).flags[epoch & 1][seat][meeting.rank];
    // What earlier kernels of the stream wrote on this GPU is visible already, and needs no release.
    if (purpose == Purpose::kAfterWrites) store_release(theirs, word, meeting.one_gpu);
    else store_relaxed(theirs, word);
    Patience patience(seat);
    while (sound && load_acquire(&mine.flags[epoch & 1][seat][peer], meeting.one_gpu) != word)
      sound = !patience.exhausted(meeting, peer, epoch, mine.push_epochs[seat]);
  } else if (purpose == Purpose::kBeforePeerWrites && threadIdx.x == blockDim.x - 1) {
    sound = sound_lately(meeting);  // in another warp, so that it overlaps the wait
  }
  sound = __syncthreads_and(sound);
  if (threadIdx.x == 0) {
    mine.barrier_epochs[seat] = epoch;
    sound ? meeting.begin() : meeting.abandon();
  }
  return sound;
}

__device__ inline u32 next_barrier_epoch(const Meeting& meeting, u32 seat = blockIdx.x) {
  return meeting.space(meeting.rank).barrier_epochs[seat] + 1;
}

}  // namespace clique
