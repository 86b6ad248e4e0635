// All-reduce for small messages, in one trip: each thread writes its pack into every peer's inbox
// with the tag beside each word, and waits for theirs. A reader clears what it has read.
// With no bytes it is a barrier.
#include "completion.cuh"
#include "numbers.cuh"
#include "packs.cuh"
#include "spin.cuh"

namespace clique {

// Only 8 bytes are sure to arrive together, so a pack travels as two, half of each being tags.
struct Inbox {
  Pack lines[2][PUSH_THREADS];
};

__device__ inline Inbox& inbox(const Comm& comm, u32 reader, u32 writer, u32 epoch) {
  Inbox* const all = reinterpret_cast<Inbox*>(&comm.space(reader) + 1);
  return all[(blockIdx.x * 2 + (epoch & 1)) * comm.size + writer];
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
__device__ inline bool receive(const Comm& comm, u32 epoch, u32 first, Pack own, Total& total) {
  const auto is_peer = [&](u32 rank) { return rank < comm.size && rank != comm.rank; };
  const auto line = [&](u32 writer, u32 half) {
    return &inbox(comm, comm.rank, writer, epoch).lines[half][threadIdx.x];
  };
  Pack lines[kBatch][2] = {};
  for (SpinTimeout timeout;;) {
#pragma unroll
    for (u32 i = 0; i < 2 * kBatch; ++i)
      if (is_peer(first + i / 2)) lines[i / 2][i % 2] = load_relaxed(line(first + i / 2, i % 2));
    u32 late = kMaxRanks;
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i)
      if (is_peer(first + i) && !stamped(lines[i], comm.tag)) late = min(late, first + i);
    if (late == kMaxRanks) break;
    const u32& barriers = comm.space(comm.rank).barrier_epochs[blockIdx.x];
    if (timeout.exhausted(comm, late, epoch, barriers)) return false;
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
    if (first + i < comm.size) total.add(pack, first + i == 0);
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(PUSH_THREADS)
push(const __grid_constant__ LocalCall call) {
  const Comm& comm = call.comm;
  await_previous_kernel();
  u32& epochs = comm.space(comm.rank).push_epochs[blockIdx.x];
  const u32 epoch = epochs + 1;
  const u64 offset = (blockIdx.x * PUSH_THREADS + threadIdx.x) * sizeof(Pack);
  if (offset < call.bytes || offset == 0) {
    const Pack own = load_partial(call.source + offset, call.bytes - offset);
#pragma unroll 1
    for (u32 peer = 0; peer < comm.size; ++peer) {
      if (peer == comm.rank) continue;
      auto& lines = inbox(comm, peer, comm.rank, epoch).lines;
      store_relaxed(&lines[0][threadIdx.x], stamp(own.words[0], own.words[1], comm.tag));
      store_relaxed(&lines[1][threadIdx.x], stamp(own.words[2], own.words[3], comm.tag));
    }
    Total total;
    bool sound = true;
#pragma unroll 1
    for (u32 first = 0; sound && first < comm.size; first += kBatch)
      sound = receive(comm, epoch, first, own, total);
    if (sound) store_partial(call.target + offset, call.bytes - offset, total.finish(comm.size));
    sound ? comm.begin() : comm.abandon();
  }
  __syncthreads();
  if (threadIdx.x == 0) epochs = epoch;
  complete(comm, call.serial);
}

}  // namespace clique
