// LogFMT-10 in the host's collectives.
#pragma once

#include "cuda/logfmt_math.cuh"
#include "simd/codec_loops.h"
#include "shm/collectives.h"

namespace clique {

// What a rank has encoded of its own data.
struct Tally {
  u64 bytes = 0, groups = 0, cast_groups = 0;

  void add(size_t count, size_t message_bytes) {
    const size_t raw_bytes = count / kGroup * kMetaBytes + 2 * count;
    bytes += message_bytes;
    groups += count / kGroup;
    cast_groups += (raw_bytes - message_bytes) / (kRawBytes - kCastBytes);
  }
};

void all_reduce_encoded(const Job& job, size_t count, Tally& tally);

}  // namespace clique
