// Spins that end, whatever the peers do.
#pragma once

#include "comm.cuh"

namespace clique {

// The host's watchdog goes first, since it can name both calls and follow a chain of waits. The
// kernels report what it cannot see: replays, and peers whose streams are late.
constexpr u64 kHostsHeadStartNs = 30'000'000;

// In the place of a channel: a wait for something of a peer's that is already running, such as its
// import thread.
constexpr u32 kForAnImport = ~0u;

// A block waits in a channel: the flags and epochs of one index, which is usually its own.
// Channel 0 is part of every call, so the sum of its two epochs numbers the waits alike on all
// ranks, whichever algorithms they take. Ranks stuck in one round with different tags have
// made different calls.
//
// SIGSTOP does not stop a kernel, so the timeout goes by the host's clock, which it does stop. That
// clock read `since_ms` early in the wait, or has not been read yet if this is 0.
__device__ __noinline__ bool hopeless(const Comm& comm, u32 channel, u32 peer, u32 round,
                                      u64 spun_ns, u32 since_ms, bool* seen_gone) {
  if (comm.halted()) return true;
  const u64 mine = u64(round) << 32 | comm.tag;
  if (channel == 0) {
    store_relaxed(&comm.block(comm.rank).stuck, mine);
    store_relaxed(&comm.block(comm.rank).spun_ms, u32(spun_ns / 1'000'000));
    const u64 theirs = load_relaxed(&comm.block(peer).stuck);
    if (theirs && theirs >> 32 == round && theirs != mine && spun_ns > kHostsHeadStartNs) {
      comm.mismatch(peer, u32(theirs));
      return true;
    }
  }
  // The peer may have signalled just before it left, so the flag is read again in between.
  if (*seen_gone) {
    comm.fail(Failure::LOST, 1ull << peer);
    return true;
  }
  *seen_gone = load_relaxed(&comm.block(peer).state) >= State::LEFT;

  if (!since_ms) return false;
  // A rank that waits for an import would be taken for late. Channel 0 can name all the absent ranks.
  const u64 head_start_ns = channel == kForAnImport ? 0 : kHostsHeadStartNs + (channel ? 50'000'000 : 0);
  constexpr u64 kLongestSuspensionNs = 24 * 3600 * 1'000'000'000ull;
  const RankBlock& own = comm.block(comm.rank);
  const u64 limit_ns = load_relaxed(&own.timeout_ns) + head_start_ns;
  if (spun_ns < limit_ns) return false;
  const u64 waited_ns = u64(load_relaxed(&own.awake_ms) - since_ms) * 1'000'000;
  if (waited_ns < limit_ns && spun_ns < limit_ns + kLongestSuspensionNs) return false;
  u64 absent = 1ull << peer;
#pragma unroll 1
  for (u32 rank = 0; channel == 0 && rank < comm.size; ++rank)
    if (load_relaxed(&comm.block(rank).stuck) != mine) absent |= 1ull << rank;
  comm.fail(Failure::TIMEOUT, absent, [&](Report& report) { report.waited_ns = waited_ns; });
  return true;
}

// One thread's wait. A short one never looks at the control block. In a long one the first warp
// of the grid looks often and the others rarely, in case that warp has finished.
class SpinTimeout {
 public:
  __device__ explicit SpinTimeout(u32 channel = blockIdx.x) : channel_(channel) {}

  // `epoch` is the one waited for; `other_epoch` is this channel's epoch of the other kind.
  __device__ bool exhausted(const Comm& comm, u32 peer, u32 epoch, const u32& other_epoch) {
    if (++polls_ % 512 != 128) return false;
    if (comm.stopped()) return true;
    const u64 now = now_ns();
    if (!start_ns_ || now < start_ns_) start_ns_ = looked_ns_ = now;
    if ((channel_ || threadIdx.x >= warpSize) && now - looked_ns_ < 10'000'000) return false;
    looked_ns_ = now;
    if (!since_ms_ && now - start_ns_ > 10'000'000)
      since_ms_ = load_relaxed(&comm.block(comm.rank).awake_ms);
    bool seen_gone = gone_ == peer;
    const u32 round = epoch + other_epoch;
    const bool over = hopeless(comm, channel_, peer, round, now - start_ns_, since_ms_, &seen_gone);
    if (seen_gone) gone_ = peer;
    return over;
  }

 private:
  u32 channel_, polls_ = 0, gone_ = kMaxRanks, since_ms_ = 0;
  u64 start_ns_ = 0, looked_ns_ = 0;
};

// Whether the clique was sound a moment ago. Reads of the failure record queue up, across all
// ranks, so one thread looks for all and its answer serves the kernels that follow closely.
__device__ inline bool sound_lately(const Comm& comm) {
  constexpr u64 kLastsNs = 1'000'000, kLooking = ~0ull, kHalted = kLooking - 1;
  u64* const looked = &comm.space(comm.rank).looked_ns;
  const bool stopped = comm.stopped();
  u64 seen = load_relaxed(looked);
  if (seen < kHalted && now_ns() - seen > kLastsNs) {
    const bool first = atomicCAS(looked, seen, kLooking) == seen;
    if (first) store_relaxed(looked, comm.halted() ? kHalted : now_ns());
    seen = kLooking;
  }
  while (seen == kLooking) seen = load_relaxed(looked);  // the thread that looks waits for nobody
  return !stopped && seen != kHalted;
}

enum class Purpose {
  kAfterWrites,      // peers will read what this block has written
  kAfterReads,       // it has only read peers' arrays, and has stored what it read, so its loads are over
  kBeforePeerWrites  // this block has written nothing, and goes on to write peers' arrays
};

// Meets the block of this channel on every rank. False, in all threads, if the clique has failed.
// Flags are compared for equality, so epochs may wrap.
__device__ __forceinline__ bool barrier(const Comm& comm, Purpose purpose, u32 epoch, u32 channel = blockIdx.x) {
  Workspace& mine = comm.space(comm.rank);
  const u32 peer = threadIdx.x;
  bool sound = true;
  if (purpose != Purpose::kBeforePeerWrites) __syncthreads();
  if (peer < comm.size && peer != comm.rank) {
    const u64 word = u64(epoch) << 32 | comm.tag;
    u64* const theirs = &comm.space(peer).flags[epoch & 1][channel][comm.rank];
    // What earlier kernels of the stream wrote on this GPU is visible already, and needs no release.
    if (purpose == Purpose::kAfterWrites) store_release(theirs, word, comm.one_gpu);
    else store_relaxed(theirs, word);
    SpinTimeout timeout(channel);
    while (sound && load_acquire(&mine.flags[epoch & 1][channel][peer], comm.one_gpu) != word)
      sound = !timeout.exhausted(comm, peer, epoch, mine.push_epochs[channel]);
  } else if (purpose == Purpose::kBeforePeerWrites && threadIdx.x == blockDim.x - 1) {
    sound = sound_lately(comm);  // in another warp, so that it overlaps the wait
  }
  sound = __syncthreads_and(sound);
  if (threadIdx.x == 0) {
    mine.barrier_epochs[channel] = epoch;
    sound ? comm.begin() : comm.abandon();
  }
  return sound;
}

__device__ inline u32 next_barrier_epoch(const Comm& comm, u32 channel = blockIdx.x) {
  return comm.space(comm.rank).barrier_epochs[channel] + 1;
}

}  // namespace clique
