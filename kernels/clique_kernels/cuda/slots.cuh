// How encoded groups travel between GPUs. Each has a slot of 256 bytes, of which a cast group
// touches 160, so no group waits to learn its place. A raw group lies in its slot as it does in
// its array. Thread t of a team has the group's packs t and t + 8.
#pragma once

#include "logfmt.cuh"
#include "comm.cuh"
#include "packs.cuh"

namespace clique {

constexpr u32 kTeams = CODEC_THREADS / kTeam;  // in a block

__device__ inline u32 team() { return threadIdx.x / kTeam; }
__device__ inline u32 member() { return threadIdx.x % kTeam; }

// Zeros stand for what is past the array's end.
__device__ inline Share load_values(const u8* array, u64 bytes, u32 group) {
  Share values = {};
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u64 at = u64(group) * kRawBytes + (half * kTeam + member()) * sizeof(Pack);
    if (at < bytes) values.packs[half] = load_partial(array + at, bytes - at);
  }
  return values;
}

__device__ inline void store_values(u8* array, u64 bytes, u32 group, const Share& values) {
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u64 at = u64(group) * kRawBytes + (half * kTeam + member()) * sizeof(Pack);
    if (at < bytes) store_partial(array + at, bytes - at, values.packs[half]);
  }
}

struct Encoded {
  Share share;
  u32 meta;
  bool cast;
};

// The whole warp calls it. A group that is not `whole` stays raw.
__device__ inline Encoded encode_group(const Share& values, u32 codec, bool whole) {
  const u32 found = codec ? survey(values) : 0, meta = whole ? found : 0;
  if (is_cast(meta, codec)) return {make_packet(values, grid_of<One>(meta)), meta, true};
  return {values, meta, false};
}

struct Slots {
  u8* start;
  u64 meta_offset;
  u32 codec;  // without one there is no metadata

  __device__ u8* slot(u32 group) const { return start + u64(group) * kRawBytes; }
  __device__ u32& meta(u32 group) const { return reinterpret_cast<u32*>(start + meta_offset)[group]; }
  __device__ u32& fifth_word(u32 group) const {
    return reinterpret_cast<u32*>(slot(group) + kTeam * sizeof(Pack))[member()];
  }

  __device__ void store(u32 group, const Encoded& encoded) const {
    Pack* const packs = reinterpret_cast<Pack*>(slot(group)) + member();
    store_data(packs, encoded.share.packs[0]);
    if (encoded.cast) fifth_word(group) = encoded.share.word(4);
    else store_data(packs + kTeam, encoded.share.packs[1]);
    if (codec && member() == 0) meta(group) = encoded.meta;
  }

  __device__ Encoded load(u32 group) const {
    const Pack* const packs = reinterpret_cast<const Pack*>(slot(group)) + member();
    Encoded encoded = {};
    if (codec) encoded.meta = meta(group);
    encoded.share.packs[0] = load_data(packs);
    encoded.cast = is_cast(encoded.meta, codec);
    if (encoded.cast) encoded.share.word(4) = fifth_word(group);
    else encoded.share.packs[1] = load_data(packs + kTeam);
    return encoded;
  }
};

class Sums {
 public:
  // A sum that starts from -0 changes no first term, not even a zero.
  __device__ explicit Sums(float start) {
#pragma unroll
    for (float& sum : sums_) sum = start;
  }

  __device__ void add(const Encoded& term, float weight) {
    if (term.cast) {
      const Grid grid = grid_of<One>(term.meta);
#pragma unroll
      for (u32 index = 0; index < 16; ++index)
        sums_[index] += weight * read_packet(term.share, index, grid);
    } else {
#pragma unroll
      for (u32 index = 0; index < 16; ++index)
        sums_[index] += weight * One::floats(term.share.value(index));
    }
  }

  __device__ void divide(float divisor) {
#pragma unroll
    for (float& sum : sums_) sum /= divisor;
  }

  __device__ Share round() const {
    Share values;
#pragma unroll
    for (u32 index = 0; index < 8; ++index)
      values.word(index) =
          to_bfloat16<One>(sums_[2 * index]) | to_bfloat16<One>(sums_[2 * index + 1]) << 16;
    return values;
  }

 private:
  float sums_[16];
};

// For `stats`: one thread of a block adds the values that it answers for and the groups cast.
__device__ inline void add_to_tally(const Comm& comm, u64 count, u32 cast) {
  u64* const tally = comm.space(comm.rank).tally;
  if (count) atomicAdd(&tally[0], 2 * count);
  if (count) atomicAdd(&tally[1], count / kGroup);
  if (cast) atomicAdd(&tally[2], u64(cast));
}

}  // namespace clique
