// All-reduce for small messages, in one trip: each thread writes its pack into every peer's inbox
// with the tag beside each word, and waits for theirs. A reader clears what it has read.
// With no bytes it is a barrier.
#include "landing.cuh"
#include "numbers.cuh"
#include "packs.cuh"
#include "spin.cuh"

namespace clique {

// Only 8 bytes are sure to arrive together, so a pack travels as two, half of each being tags.
struct Inbox {
  Pack lines[2][PUSH_THREADS];
};

__device__ inline Inbox& inbox(const Meeting& meeting, u32 reader, u32 writer, u32 epoch) {
  Inbox* const all = reinterpret_cast<Inbox*>(&meeting.space(reader) + 1);
  return all[(blockIdx.x * 2 + (epoch & 1)) * meeting.size + writer];
}

__device__ inline Pack stamp(u32 first, u32 second, u32 tag) {
  Pack line;
  line.words[0] = first, line.words[2] = second;
  line.words[1] = line.words[3] = tag;
  return line;
}

__device__ inline bool stamped(const Pack (&lines)[2], u32 tag) {
  return lines[0].words[1] == tag && lines[0].words[3] == tag &&
         lines[1].words[1] == tag && lines[1].words[3] == tag;
}

// Adds the packs of the ranks from `first` on, a batch of them. False if the clique has failed.
__device__ inline bool receive(const Meeting& meeting, u32 epoch, u32 first, Pack own, Total& total) {
  const auto is_peer = [&](u32 rank) { return rank < meeting.size && rank != meeting.rank; };
  const auto line = [&](u32 writer, u32 half) {
    return &inbox(meeting, meeting.rank, writer, epoch).lines[half][threadIdx.x];
  };
  Pack lines[kBatch][2] = {};
  for (Patience patience;;) {
#pragma unroll
    for (u32 i = 0; i < 2 * kBatch; ++i)
      if (is_peer(first + i / 2)) lines[i / 2][i % 2] = load_relaxed(line(first + i / 2, i % 2));
    u32 late = kMaxRanks;
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i)
      if (is_peer(first + i) && !stamped(lines[i], meeting.tag)) late = min(late, first + i);
    if (late == kMaxRanks) break;
    const u32& barriers = meeting.space(meeting.rank).barrier_epochs[blockIdx.x];
    if (patience.exhausted(meeting, late, epoch, barriers)) return false;
  }
#pragma unroll
  for (u32 i = 0; i < kBatch; ++i) {
    Pack pack = own;
    if (is_peer(first + i)) {
#pragma unroll
      for (u32 word = 0; word < 4; ++word) pack.words[word] = lines[i][word / 2].words[word % 2 * 2];
      store_relaxed(line(first + i, 0), Pack{});
      store_relaxed(line(first + i, 1), Pack{});
    }
    if (first + i < meeting.size) total.add(pack, first + i == 0);
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(PUSH_THREADS)
push(const __grid_constant__ LocalCall call) {
  const Meeting& meeting = call.meeting;
  await_previous_kernel();
  u32& epochs = meeting.space(meeting.rank).push_epochs[blockIdx.x];
  const u32 epoch = epochs + 1;
  const u64 offset = (blockIdx.x * PUSH_THREADS + threadIdx.x) * sizeof(Pack);
  if (offset < call.bytes || offset == 0) {
    const Pack own = load_partial(call.source + offset, call.bytes - offset);
#pragma unroll 1
    for (u32 peer = 0; peer < meeting.size; ++peer) {
      if (peer == meeting.rank) continue;
      auto& lines = inbox(meeting, peer, meeting.rank, epoch).lines;
      store_relaxed(&lines[0][threadIdx.x], stamp(own.words[0], own.words[1], meeting.tag));
      store_relaxed(&lines[1][threadIdx.x], stamp(own.words[2], own.words[3], meeting.tag));
    }
    Total total;
    bool sound = true;
#pragma unroll 1
    for (u32 first = 0; sound && first < meeting.size; first += kBatch)
      sound = receive(meeting, epoch, first, own, total);
    if (sound) store_partial(call.target + offset, call.bytes - offset, total.finish(meeting.size));
    sound ? meeting.begin() : meeting.abandon();
  }
  __syncthreads();
  if (threadIdx.x == 0) epochs = epoch;
  land(meeting, call.serial);
}

}  // namespace clique
