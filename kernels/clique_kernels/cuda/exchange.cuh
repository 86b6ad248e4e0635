// Where an expert exchange keeps things, on the GPU and on the host. `exchange.py` packs these.
//
// A rank's buffer is a header and two halves. A call writes one half, meets once, and reads it,
// and the next call takes the other: a rank that writes a half again has been through a barrier
// that its readers came to when they were done. A half is a table of expert ids, and rows. In a
// dispatch they are the rank's own tokens, which peers fetch. In a combine there is a row for each
// choice, that is each of a token's `top_k` ids, and the expert's rank writes it.
#pragma once

#include "logfmt_math.cuh"

#ifdef __CUDACC__
#define CLIQUE_METHOD __device__
#else
#define CLIQUE_METHOD
#endif

namespace clique {

// In the buffer, so that graphs replay. No kernel both reads and writes one of the counts.
struct BufferHeader {
  u32 finished, started;
  u32 complained;
};

// For each choice of each rank, `rows` has the row of this rank's output that it went to, or:
constexpr i32 kNoExpert = -1, kElsewhere = -2;

struct Exchange {
  u8* buffers;
  u64 stride, header_bytes, half_bytes, table_bytes, pitch;
  u64 meta_offset;  // in a row: where scales are, and on the GPU LogFMT's metadata
  u32 rank, size, local_experts, hidden, max_tokens, top_k;

  CLIQUE_METHOD BufferHeader& header() const {
    return *reinterpret_cast<BufferHeader*>(buffers + rank * stride);
  }
  CLIQUE_METHOD u8* half(u32 of, u32 turn) const {
    return buffers + of * stride + header_bytes + turn % 2 * half_bytes;
  }
  CLIQUE_METHOD i32* ids(u32 of, u32 turn, u32 token) const {
    return reinterpret_cast<i32*>(half(of, turn)) + token * top_k;
  }
  CLIQUE_METHOD u8* row(u32 of, u32 turn, u32 index) const {
    return half(of, turn) + table_bytes + index * pitch;
  }
  CLIQUE_METHOD u32 choices() const { return max_tokens * top_k; }  // of one rank
  CLIQUE_METHOD u32 all_tokens() const { return size * max_tokens; }

  // Negative unless the expert is this rank's.
  CLIQUE_METHOD i32 local(i32 id) const {
    const u32 index = id - rank * local_experts;
    return id < 0 ? kNoExpert : index < local_experts ? i32(index) : kElsewhere;
  }
  // After a failure `rows` may hold anything, so this is the test for a row, and not the sign.
  CLIQUE_METHOD bool is_row(i32 row) const { return u32(row) < local_experts * all_tokens(); }
};

// The caller's [tokens, top_k] array.
struct Matrix {
  const u8* data;
  i64 row_stride, column_stride;
  u64 dtype;

  template <class T>
  CLIQUE_METHOD T at(u32 token, u32 k) const {
    return *reinterpret_cast<const T*>(data + token * row_stride + k * column_stride);
  }

  CLIQUE_METHOD i64 integer(u32 token, u32 k) const {
    switch (dtype) {
      case DType::INT8: return at<i8>(token, k);
      case DType::UINT8: return at<u8>(token, k);
      case DType::INT16: return at<i16>(token, k);
      case DType::UINT16: return at<u16>(token, k);
      case DType::INT32: return at<i32>(token, k);
      case DType::UINT32: return at<u32>(token, k);
      case DType::INT64: return at<i64>(token, k);
      default: return at<u64>(token, k) >> 63 ? ~0ull >> 1 : at<u64>(token, k);
    }
  }
};

struct Dispatch {
  Exchange exchange;
  Matrix ids;
  const u8* x;
  u8* tokens;
  u8* scales;  // null unless the tokens go as E4M3
  i32* counts;
  i32* rows;
  u64 count;  // of this rank's tokens

  CLIQUE_METHOD u32 token_bytes() const { return exchange.hidden * (scales ? 1 : 2); }
  CLIQUE_METHOD u32 scale_bytes() const { return scales ? exchange.hidden / kGroup * 4 : 0; }

  // What is wrong with a choice, or null.
  CLIQUE_METHOD const char* fault(u32 token, u32 k) const {
    const i64 id = ids.integer(token, k);
    if (id < -1 || id >= exchange.local_experts * exchange.size) return "which is out of range";
    for (u32 earlier = 0; id >= 0 && earlier < k; ++earlier)
      if (ids.integer(token, earlier) == id) return "which that token has twice";
    return nullptr;
  }

  // Says so in `text`, which has room for 128 characters.
  CLIQUE_METHOD void complain(u32 token, u32 k, char* text) const {
    const auto say = [&](const char* words) {
      while ((*text = *words++)) ++text;
    };
    const auto number = [&](i64 value) {
      if (value < 0) say("-");
      const u64 magnitude = value < 0 ? 0 - u64(value) : value;
      u64 power = 1;
      while (magnitude / power >= 10) power *= 10;
      for (; power; power /= 10) *text++ = '0' + magnitude / power % 10;
    };
    say("topk_idx["), number(token), say(", "), number(k), say("] is expert ");
    number(ids.integer(token, k)), say(", "), say(fault(token, k));
  }
};

struct Combine {
  Exchange exchange;
  Matrix weights;
  const u8* y;
  const i32* rows;
  u8* out;
  u32 count, codec;
};

}  // namespace clique
