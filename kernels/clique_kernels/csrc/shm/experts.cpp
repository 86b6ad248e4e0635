// The host's side of an expert exchange, whose layout is that of the GPU's. `_host.pyi` describes
// each function. A step of the caller's comes between posting and reading.
#include <nanobind/stl/string.h>

#include "cuda/exchange.cuh"
#include "shm/member.h"

namespace clique {
namespace {

template <class Call, void (*work)(const Call&)>
void without_gil(nb::bytes packed) {
  const Call call = unpack<Call>(packed);
  LazyGilRelease gil;
  gil.before_blocking();
  work(call);
}

u32 start_turn(const Exchange& exchange) { return ++exchange.header().started; }

std::string find_fault(nb::bytes packed) {
  const auto dispatch = unpack<Dispatch>(packed);
  char text[128] = "";
  for (u32 token = 0; token < dispatch.count; ++token)
    for (u32 k = 0; k < dispatch.exchange.top_k && !*text; ++k)
      if (dispatch.fault(token, k)) dispatch.complain(token, k, text);
  return text;
}

void post_tokens(const Dispatch& dispatch) {
  const Exchange& exchange = dispatch.exchange;
  const u32 turn = start_turn(exchange);
  const size_t bytes = 2 * exchange.hidden;
  std::fill_n(exchange.ids(exchange.rank, turn, 0), exchange.choices(), kNoExpert);
  for (u32 token = 0; token < dispatch.count; ++token) {
    for (u32 k = 0; k < exchange.top_k; ++k)
      exchange.ids(exchange.rank, turn, token)[k] = dispatch.ids.integer(token, k);
    u8* const row = exchange.row(exchange.rank, turn, token);
    const u8* const values = dispatch.x + token * bytes;
    if (!dispatch.scales) copy(row, values, bytes);
    else codec_loops()->to_e4m3(values, exchange.hidden / kGroup, row, row + exchange.meta_offset);
  }
}

void collect(const Dispatch& dispatch) {
  const Exchange& exchange = dispatch.exchange;
  const u32 turn = exchange.header().started, capacity = exchange.all_tokens();
  const size_t bytes = dispatch.token_bytes(), scale_bytes = dispatch.scale_bytes();
  std::fill_n(dispatch.counts, exchange.local_experts, 0);
  i32* rows = dispatch.rows;
  for (u32 rank = 0; rank < exchange.size; ++rank) {
    for (u32 token = 0; token < exchange.max_tokens; ++token) {
      const u8* const from = exchange.row(rank, turn, token);
      for (u32 k = 0; k < exchange.top_k; ++k, ++rows) {
        const i32 expert = *rows = exchange.local(exchange.ids(rank, turn, token)[k]);
        // Only ids that were changed after their check could overfill an expert.
        if (expert < 0 || u32(dispatch.counts[expert]) == capacity) continue;
        const size_t row = *rows = expert * capacity + dispatch.counts[expert]++;
        copy(dispatch.tokens + row * bytes, from, bytes);
        copy(dispatch.scales + row * scale_bytes, from + exchange.meta_offset, scale_bytes);
      }
    }
  }
}

void post_answers(nb::bytes packed, Tally& tally) {
  const auto combine = unpack<Combine>(packed);
  const Exchange& exchange = combine.exchange;
  const u32 turn = start_turn(exchange);
  const size_t hidden = exchange.hidden;
  LazyGilRelease gil;
  gil.before_blocking();
  const i32* rows = combine.rows;
  for (u32 rank = 0; rank < exchange.size; ++rank) {
    for (u32 choice = 0; choice < exchange.choices(); ++choice, ++rows) {
      if (!exchange.is_row(*rows) || (rank == exchange.rank && !combine.codec)) continue;
      const u8* const answer = combine.y + 2 * hidden * *rows;
      u8* const to = exchange.row(rank, turn, choice);
      if (combine.codec) tally.add(hidden, codec_loops()->encode(answer, hidden, combine.codec, to));
      else copy(to, answer, 2 * hidden);
    }
  }
}

void weigh(const Combine& combine) {
  const Exchange& exchange = combine.exchange;
  const u32 turn = exchange.header().started;
  const i32* const rows = combine.rows + exchange.rank * exchange.choices();
  std::vector<Term> terms;
  for (u32 token = 0; token < combine.count; ++token) {
    terms.clear();
    for (u32 k = 0, choice = token * exchange.top_k; k < exchange.top_k; ++k, ++choice) {
      if (rows[choice] == kNoExpert) continue;
      const bool stayed = !combine.codec && exchange.is_row(rows[choice]);
      const u8* const answer = stayed ? combine.y + size_t(rows[choice]) * 2 * exchange.hidden
                                      : exchange.row(exchange.rank, turn, choice);
      terms.push_back({answer, combine.weights.at<float>(token, k)});
    }
    codec_loops()->mix({terms.data(), u32(terms.size()), 0.0f}, exchange.hidden, combine.codec,
                       combine.out + size_t(token) * 2 * exchange.hidden);
  }
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.def("find_fault", find_fault);
  module.def("post_tokens", without_gil<Dispatch, post_tokens>);
  module.def("collect", without_gil<Dispatch, collect>);
  module.def("post_answers", post_answers);
  module.def("weigh", without_gil<Combine, weigh>);
}

}  // namespace clique
