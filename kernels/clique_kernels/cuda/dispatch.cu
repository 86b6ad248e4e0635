// Sends tokens to their experts: `post_tokens`, a barrier, `route` and `collect`. Whatever the
// peers' tables hold, nothing is written outside the outputs.
#include "copy_row.cuh"
#include "exchange.cuh"
#include "slots.cuh"

namespace clique {

struct DispatchCall {
  Comm comm;
  Dispatch dispatch;
};

// Only the device sees the ids, so a wrong one cannot be refused. It fails the clique instead.
__device__ __noinline__ void reject(const DispatchCall& call, u32 token, u32 k) {
  const Comm& comm = call.comm;
  if (atomicExch(&call.dispatch.exchange.header().complained, 1) || comm.halted()) return;
  call.dispatch.complain(token, k, comm.block(comm.rank).device_report.text);
  comm.fail(Failure::ABORTED, 1ull << comm.rank);
}

__device__ inline void store_e4m3(u8* row, u64 meta_offset, u32 group, const Share& values, u32 meta) {
  const float scale = e4m3_scale<One>(meta);
  if (member() == 0) reinterpret_cast<float*>(row + meta_offset)[group] = scale;
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    u64 bytes = 0;
#pragma unroll
    for (u32 index = 0; index < 8; ++index)
      bytes |= u64(to_e4m3<One>(One::floats(values.value(8 * half + index)) / scale)) << 8 * index;
    reinterpret_cast<u64*>(row + group * kGroup)[half * kTeam + member()] = bytes;
  }
}

// A block for each of `max_tokens` tokens.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
post_tokens(const __grid_constant__ DispatchCall call) {
  const Dispatch& dispatch = call.dispatch;
  const Exchange& exchange = dispatch.exchange;
  if (__syncthreads_or(call.comm.stopped())) return;
  const u32 token = blockIdx.x, turn = exchange.header().finished + 1;
  if (token == 0 && threadIdx.x == 0) exchange.header().started = turn;
  const bool exists = token < dispatch.count;
  for (u32 k = threadIdx.x; k < exchange.top_k; k += CODEC_THREADS) {
    const bool wrong = exists && dispatch.fault(token, k);
    if (wrong) reject(call, token, k);
    exchange.ids(exchange.rank, turn, token)[k] =
        exists && !wrong ? dispatch.ids.integer(token, k) : kNoExpert;
  }
  if (!exists) return;

  const u64 bytes = 2 * exchange.hidden;
  u8* const row = exchange.row(exchange.rank, turn, token);
  if (!dispatch.scales) return copy_row(dispatch.x + token * bytes, bytes, row);
#pragma unroll 1
  for (u32 first = 0; first * kGroup < exchange.hidden; first += kTeams) {
    const u32 group = first + team();
    const Share values = load_values(dispatch.x + token * bytes, bytes, group);
    const u32 meta = survey(values);
    if (group * kGroup < exchange.hidden) store_e4m3(row, exchange.meta_offset, group, values, meta);
  }
}

// A block for each local expert, which numbers the tokens that have chosen it.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
route(const __grid_constant__ DispatchCall call) {
  __shared__ u32 found_by[CODEC_THREADS / kWarp];
  const Dispatch& dispatch = call.dispatch;
  const Exchange& exchange = dispatch.exchange;
  if (__syncthreads_or(call.comm.stopped())) return;
  const u32 expert = blockIdx.x, turn = exchange.header().started;
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  u32 total = 0;
#pragma unroll 1
  for (u32 first = 0; first < exchange.all_tokens(); first += CODEC_THREADS) {
    const u32 token = first + threadIdx.x;
    i32* const rows = dispatch.rows + token * exchange.top_k;
    i32 choice = -1;
    if (token < exchange.all_tokens()) {
      const i32* const ids = exchange.ids(token / exchange.max_tokens, turn, token % exchange.max_tokens);
#pragma unroll 4
      for (u32 k = 0; k < exchange.top_k; ++k)
        if (exchange.local(ids[k]) == i32(expert)) choice = k;
      // The choices that are nobody's here are dealt round the blocks.
      for (u32 k = expert; k < exchange.top_k; k += gridDim.x)
        if (const i32 local = exchange.local(ids[k]); local < 0) rows[k] = local;
    }
    const u32 found = __ballot_sync(kWholeWarp, choice >= 0);
    if (lane == 0) found_by[warp] = __popc(found);
    __syncthreads();
    u32 before = total + __popc(found & ((1u << lane) - 1));
#pragma unroll
    for (u32 other = 0; other < CODEC_THREADS / kWarp; ++other) {
      before += other < warp ? found_by[other] : 0;
      total += found_by[other];
    }
    if (choice >= 0) rows[choice] = expert * exchange.all_tokens() + before;
    __syncthreads();
  }
  if (threadIdx.x == 0) dispatch.counts[expert] = total;
}

// A block for each token of each rank. A token crosses the link once, however many experts here
// want it.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
collect(const __grid_constant__ DispatchCall call) {
  const Dispatch& dispatch = call.dispatch;
  const Exchange& exchange = dispatch.exchange;
  const u32 token = blockIdx.x, turn = exchange.header().started;
  const i32* const rows = dispatch.rows + token * exchange.top_k;
  const bool stopped = call.comm.stopped();
  bool wanted = false;
  for (u32 k = threadIdx.x % kWarp; k < exchange.top_k; k += kWarp) wanted |= exchange.is_row(rows[k]);
  wanted = __any_sync(kWholeWarp, wanted);
  if (stopped) return;
  if (token == 0 && threadIdx.x == 0) exchange.header().finished = turn;
  if (!wanted) return;

  const auto spread = [&](const u8* from, u8* to, u32 bytes) {
    copy_row(from, bytes, exchange.top_k, [&](u32 k) {
      return exchange.is_row(rows[k]) ? to + u64(rows[k]) * bytes : nullptr;
    });
  };
  const u8* const from = exchange.row(token / exchange.max_tokens, turn, token % exchange.max_tokens);
  spread(from, dispatch.tokens, dispatch.token_bytes());
  spread(from + exchange.meta_offset, dispatch.scales, dispatch.scale_bytes());
}

}  // namespace clique
