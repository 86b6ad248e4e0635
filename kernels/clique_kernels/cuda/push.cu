// All-reduce for small messages, in one trip. Each thread has one pack.
#include "completion.cuh"
#include "inbox.cuh"
#include "packs.cuh"

namespace clique {

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
push(const __grid_constant__ LocalCall call) {
  const u64 offset = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Pack);
  const bool has_pack = offset < call.bytes, takes_part = offset - threadIdx.x % kWarp * sizeof(Pack) < call.bytes;
  await_previous_kernel();
  const Push push(call.comm);
  Pack pack;
  const auto load = [&] { pack = has_pack ? load_partial(call.source + offset, call.bytes - offset) : Pack{}; };
  load();
  if (takes_part) push.send(pack);
  push.end_epoch();
  if (takes_part) {
    if (push.receive(pack, load) && has_pack) store_partial(call.target + offset, call.bytes - offset, pack);
    push.clear();
  }
  complete(call.comm, call.serial);
}

}  // namespace clique
