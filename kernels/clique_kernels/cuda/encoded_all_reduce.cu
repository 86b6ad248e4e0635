// A two-shot all-reduce in which both halves travel as LogFMT-10, with the bits of the host's.
// Each rank encodes its array into its slots; between two barriers each group is added up, and
// the result replaces it in every rank's slots; and each rank decodes its own.
#include "slots.cuh"

namespace clique {

struct Round {
  Comm comm;
  u8* array;  // may be the rank's slots themselves
  u64 bytes;
  u64 slots_offset, meta_offset;  // in a workspace, and from the slots
  u32 first, end;                 // the groups for this launch
  u32 codec;
  float divisor;

  __device__ Slots slots(u32 rank) const {
    return {comm.workspaces + rank * comm.stride + slots_offset, meta_offset, codec};
  }
  __device__ bool whole(u32 group) const { return group < end && group < bytes / kRawBytes; }
};

// All threads of a block go round equally often, some with a group that is past the end.
template <class Visit>
__device__ inline void for_each_group(const Round& round, Visit visit) {
  load_corrections();
  if (__syncthreads_or(round.comm.stopped())) return;
#pragma unroll 1
  for (u32 first = round.first + blockIdx.x * kTeams; first < round.end; first += gridDim.x * kTeams)
    visit(first + team());
}

extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
contribute(const __grid_constant__ Round round) {
  u32 cast = 0;
  for_each_group(round, [&](u32 group) {
    const Share values = load_values(round.array, round.bytes, group);
    const Encoded encoded = encode_group(values, round.codec, round.whole(group));
    cast += __syncthreads_count(encoded.cast && member() == 0);
    if (group < round.end) round.slots(round.comm.rank).store(group, encoded);
  });
  if (threadIdx.x == 0) add_to_tally(round.comm, blockIdx.x ? 0 : round.bytes / 2, cast);
}

extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
add_up(const __grid_constant__ Round round) {
  for_each_group(round, [&](u32 group) {
    const u32 ranks = group < round.end ? round.comm.size : 0;
    Sums sums(-0.0f);
#pragma unroll 1
    for (u32 rank = 0; rank < ranks; ++rank) sums.add(round.slots(rank).load(group), 1);
    if (round.divisor != 1) sums.divide(round.divisor);
    const Encoded result = encode_group(sums.round(), round.codec, round.whole(group));
    __syncwarp();
#pragma unroll 1
    for (u32 rank = 0; rank < ranks; ++rank) round.slots(rank).store(group, result);
  });
}

extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
deliver(const __grid_constant__ Round round) {
  for_each_group(round, [&](u32 group) {
    Sums sums(-0.0f);
    if (group < round.end) sums.add(round.slots(round.comm.rank).load(group), 1);
    __syncwarp();
    store_values(round.array, round.bytes, group, sums.round());
  });
}

}  // namespace clique
