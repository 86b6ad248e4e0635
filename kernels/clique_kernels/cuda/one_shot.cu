// All-reduce for medium messages, with one barrier: each rank copies its data to its pad, and
// combines everybody's pads.
#include "completion.cuh"
#include "numbers.cuh"
#include "packs.cuh"
#include "spin.cuh"

namespace clique {

extern "C" __global__ void __launch_bounds__(THREADS)
one_shot(const __grid_constant__ LocalCall call) {
  const Comm& comm = call.comm;
  await_previous_kernel();
  const u32 epoch = next_barrier_epoch(comm);
  const bool given_up = comm.has_abandoned();
  const auto offset = [](u32 pack) {
    return ((pack * gridDim.x + blockIdx.x) * THREADS + threadIdx.x) * sizeof(Pack);
  };
  const auto pad = [&](u32 rank, u32 pack) {
    return &comm.space(rank).pads[epoch & 1][blockIdx.x][pack][threadIdx.x];
  };

  Pack packs[PACKS] = {};
#pragma unroll
  for (u32 pack = 0; pack < PACKS; ++pack)
    if (offset(pack) < call.bytes)
      packs[pack] = load_partial(call.source + offset(pack), call.bytes - offset(pack));
  // A peer that is late for the call which this rank gave up may still be reading the pad.
  if (__syncthreads_or(given_up)) return complete(comm, call.serial);
#pragma unroll
  for (u32 pack = 0; pack < PACKS; ++pack)
    if (offset(pack) < call.bytes) store_data(pad(comm.rank, pack), packs[pack]);

  if (barrier(comm, Purpose::kAfterWrites, epoch)) {
    combine(comm.size, packs, [&](u32 rank, u32 pack) {
      return offset(pack) < call.bytes ? load_data(pad(rank, pack)) : Pack{};
    });
#pragma unroll
    for (u32 pack = 0; pack < PACKS; ++pack)
      if (offset(pack) < call.bytes)
        store_partial(call.target + offset(pack), call.bytes - offset(pack), packs[pack]);
  }
  complete(comm, call.serial);
}

}  // namespace clique
