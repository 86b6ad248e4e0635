// Brings the experts' answers back to their tokens: `post_answers`, a barrier, and `weigh`.
// Without a codec, the answers to a rank's own tokens are read where they are.
#include "copy_row.cuh"
#include "exchange.cuh"
#include "slots.cuh"

namespace clique {

struct CombineCall {
  Comm comm;
  Combine combine;

  __device__ Slots slots(u32 rank, u32 turn, u32 choice) const {
    return {combine.exchange.row(rank, turn, choice), combine.exchange.meta_offset, combine.codec};
  }
};

__device__ inline float weight_of(const Matrix& weights, u32 token, u32 k) {
  switch (weights.dtype) {
    case DType::FLOAT16: return half_to_float(weights.at<u16>(token, k));
    case DType::BFLOAT16: return One::floats(u32(weights.at<u16>(token, k)) << 16);
    case DType::FLOAT32: return weights.at<float>(token, k);
    default: return weights.at<double>(token, k);
  }
}

// A block for each choice of each rank.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
post_answers(const __grid_constant__ CombineCall call) {
  const Combine& combine = call.combine;
  const Exchange& exchange = combine.exchange;
  const u32 turn = exchange.header().finished + 1;
  if (blockIdx.x == 0 && threadIdx.x == 0) exchange.header().started = turn;
  const i32 row = combine.rows[blockIdx.x];
  const u32 rank = blockIdx.x / exchange.choices();
  if (!exchange.is_row(row) || (!combine.codec && rank == exchange.rank)) return;
  if (__syncthreads_or(threadIdx.x == 0 && call.comm.stopped())) return;

  const u64 bytes = 2 * exchange.hidden;
  const Slots slots = call.slots(rank, turn, blockIdx.x % exchange.choices());
  if (!combine.codec) return copy_row(combine.y + row * bytes, bytes, slots.start);
  load_corrections();
  u32 cast = 0;
#pragma unroll 1
  for (u32 first = 0; first * kGroup < exchange.hidden; first += kTeams) {
    const u32 group = first + team();
    const Share values = load_values(combine.y + row * bytes, bytes, group);
    const Encoded encoded = encode_group(values, combine.codec, group < exchange.hidden / kGroup);
    if (group * kGroup < exchange.hidden) slots.store(group, encoded);
    cast += __syncthreads_count(encoded.cast && member() == 0);
  }
  if (threadIdx.x == 0) add_to_tally(call.comm, exchange.hidden, cast);
}

// A team for each group of each of this rank's tokens, and at least one block.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
weigh(const __grid_constant__ CombineCall call) {
  const Combine& combine = call.combine;
  const Exchange& exchange = combine.exchange;
  if (combine.codec) load_corrections();
  if (call.comm.stopped()) return;
  const u32 turn = exchange.header().started;
  if (blockIdx.x == 0 && threadIdx.x == 0) exchange.header().finished = turn;
  const u32 groups = (exchange.hidden + kGroup - 1) / kGroup;
  const u64 index = u64(blockIdx.x) * kTeams + team();
  const u32 token = index / groups, group = index % groups;
  if (token >= combine.count) return;

  const u64 bytes = 2 * exchange.hidden;
  Sums sums(0.0f);
#pragma unroll 1
  for (u32 k = 0, choice = token * exchange.top_k; k < exchange.top_k; ++k, ++choice) {
    const i32 row = combine.rows[exchange.rank * exchange.choices() + choice];
    if (row == kNoExpert) continue;
    const float weight = weight_of(combine.weights, token, k);
    const bool stayed = !combine.codec && exchange.is_row(row);
    sums.add(stayed ? Encoded{load_values(combine.y + row * bytes, bytes, group), 0, false}
                    : call.slots(exchange.rank, turn, choice).load(group),
             weight);
  }
  store_values(combine.out + token * bytes, bytes, group, sums.round());
}

}  // namespace clique
