// The push protocol: data is its own flag, so a call takes one trip.
//
// A warp writes its packs into every peer's inbox, and a reader clears what it has read. Only 8 bytes
// are sure to arrive together, so half a pack has arrived when it is not zero. Which halves are zero
// is in a header, beside the call's tag.
#pragma once

#include "numbers.cuh"
#include "spin.cuh"

namespace clique {

constexpr u32 kTeamLanes = 16;  // that share a header

struct Inbox {
  Pack packs[MOST_THREADS];
  u64 headers[MOST_THREADS / kTeamLanes];  // the tag, the lanes whose low half is zero, and those whose high half is
};

// A thread's view of one peer's inbox.
struct Arrival {
  Pack pack;
  u64 header;

  __device__ void look(const Inbox& inbox) {
    pack = load_relaxed(&inbox.packs[threadIdx.x]), header = load_relaxed(&inbox.headers[threadIdx.x / kTeamLanes]);
  }
  __device__ bool is_whole(u32 tag) const {
    const u32 zeros = header >> 32, low = 1u << threadIdx.x % kTeamLanes, high = low << kTeamLanes;
    return (u32(header) == tag) & ((pack.words[0] | pack.words[1] | (zeros & low)) != 0) & ((pack.words[2] | pack.words[3] | (zeros & high)) != 0);
  }
};

// For a wait that has turned out to be long. `inboxes` are all the peers', in rank order.
__device__ __noinline__ bool await_arrivals(const Comm& comm, const Inbox* inboxes, u32 epoch) {
  const u32& barriers = comm.space(comm.rank).barrier_epochs[blockIdx.x];
  SpinTimeout timeout;
#pragma unroll 1
  for (u32 index = 0; index + 1 < comm.size; ++index)
    for (Arrival arrival; arrival.look(inboxes[index]), !arrival.is_whole(comm.tag);)
      if (timeout.exhausted(comm, index + (index >= comm.rank), epoch, barriers)) return false;
  return true;
}

// A block's part in one call. Whole warps call the methods, and each thread has one pack.
class Push {
 public:
  __device__ explicit Push(const Comm& comm) : comm_(comm), epoch_(comm.space(comm.rank).push_epochs[blockIdx.x] + 1) {}

  __device__ void send(Pack own) const {
    const u32 low = __ballot_sync(kWholeWarp, !half_of(own, 0)), high = __ballot_sync(kWholeWarp, !half_of(own, 1));
    const u64 header = comm_.tag | u64(__byte_perm(low, high, threadIdx.x & kTeamLanes ? 0x7632 : 0x5410)) << 32;
#pragma unroll 1
    for (u32 index = 0; index + 1 < comm_.size; ++index) {
      const bool is_later = index >= comm_.rank;
      Inbox& theirs = inboxes(index + is_later)[comm_.rank - !is_later];
      store_relaxed(&theirs.packs[threadIdx.x], own);
      if (threadIdx.x % kTeamLanes == 0) store_relaxed(&theirs.headers[threadIdx.x / kTeamLanes], header);
    }
  }

  // For all the block's threads, once, while they would only be waiting.
  __device__ void end_epoch() const {
    __syncthreads();
    if (threadIdx.x == 0) comm_.space(comm_.rank).push_epochs[blockIdx.x] = epoch_;
  }

  // Replaces this rank's pack with all ranks' result. False if the clique has failed. A long wait
  // needs the registers, so after one `reload` must read again whatever the caller had loaded.
  template <class Reload>
  __device__ bool receive(Pack& own, Reload reload) const {
    Inbox* const from = inboxes(comm_.rank);
    bool sound = true;
#pragma unroll 1
    while (sound && !add_all(from, own)) {
      sound = __all_sync(kWholeWarp, await_arrivals(comm_, from, epoch_));
      reload();
    }
    return arrived(sound);
  }

  // The same without the long wait. If it is false, nothing has happened.
  __device__ bool try_receive(Pack& own) const { return add_all(inboxes(comm_.rank), own) && arrived(true); }

  // After `receive`, when nothing is waiting for this thread any more.
  __device__ void clear() const {
    Inbox* const from = inboxes(comm_.rank);
#pragma unroll 1
    for (u32 index = 0; index + 1 < comm_.size; ++index) {
      store_relaxed(&from[index].packs[threadIdx.x], Pack{});
      if (threadIdx.x % kTeamLanes == 0) store_relaxed(&from[index].headers[threadIdx.x / kTeamLanes], 0ull);
    }
  }

 private:
  __device__ bool arrived(bool sound) const {
    start_next_kernel();
    if (threadIdx.x % kWarp == 0) sound ? comm_.begin() : comm_.abandon();
    return sound;
  }

  __device__ Inbox* inboxes(u32 reader) const {
    return reinterpret_cast<Inbox*>(&comm_.space(reader) + 1) + (blockIdx.x * 2 + (epoch_ & 1)) * (comm_.size - 1);
  }

  // False if some peer is more than about 0.1 ms late.
  __device__ bool add_all(const Inbox* from, Pack& own) const {
    Total total;
    u32 first = 0;
    if (comm_.rank == 0) total.add(own, true);
#pragma unroll 1
    for (; first + 3 < comm_.size; first += 3)
      if (!add_peers<3>(from, first, own, total)) return false;
#pragma unroll 1
    for (; first + 1 < comm_.size; ++first)
      if (!add_peers<1>(from, first, own, total)) return false;
    own = total.finish(comm_.size);
    return true;
  }

  // All of a block's warps run this loop at once, so its length is part of the latency.
  template <u32 kCount>
  __device__ bool add_peers(const Inbox* from, u32 first, Pack own, Total& total) const {
    constexpr u32 kQuickLooks = 256;
    Arrival arrivals[kCount];
#pragma unroll 1
    for (u32 looks = 0;; ++looks) {
      bool whole = true;
#pragma unroll
      for (u32 index = 0; index < kCount; ++index) arrivals[index].look(from[first + index]);
#pragma unroll
      for (u32 index = 0; index < kCount; ++index) whole &= arrivals[index].is_whole(comm_.tag);
      if (__all_sync(kWholeWarp, whole)) break;
      if (looks == kQuickLooks) return false;
    }
#pragma unroll
    for (u32 index = 0; index < kCount; ++index) {
      total.add(arrivals[index].pack, first + index == 0 && comm_.rank);
      if (first + index + 1 == comm_.rank) total.add(own, false);
    }
    return true;
  }

  const Comm& comm_;
  const u32 epoch_;
};

}  // namespace clique
