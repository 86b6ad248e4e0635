// The host's collectives. They are made of steps, and their data goes through the ranks' boxes.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "simd/copies.h"
#include "simd/loops.h"
#include "core/steps.h"

namespace clique {

// The client plans these; they are the same on every rank.
struct Tuning {
  size_t one_shot_bytes = kInlineBytes;
  size_t slice_bytes = 0;  // a box holds one slice for each rank
  size_t direct_bytes = ~0ull;  // from this length on, peers read a scatter's array themselves
  std::vector<int> pids{};      // the ranks', for those reads
};

// One rank's part in a call. A rank that gives or takes nothing has a null array.
struct Job {
  Steps& steps;
  const Signature& call;
  Waiter& waiter;
  const Tuning& tuning;
  Loop loop;
  const u8* source;
  u8* target;
  mutable bool wrote = false;  // peers' data into the target
  mutable bool lent = false;   // peers may write the target themselves, once all have posted
  mutable bool posted_places = false;  // for the next step: see `must_post_again`

  u32 rank() const { return steps.block.rank; }
  u32 size() const { return steps.block.size; }
  void step() const { steps.step(call, waiter); }
};

// An array cut into one piece for each rank.
class Partition {
 public:
  Partition() {}
  Partition(const Partition&) = delete;
  template <class BytesOf>
  Partition(u32 size, BytesOf bytes_of) {
    assign(size, bytes_of);
  }

  template <class BytesOf>
  void assign(u32 size, BytesOf bytes_of) {
    if (size > kMaxRanks) [[unlikely]] many_.resize(size + 1), starts_ = many_.data();
    size_ = size, starts_[0] = longest = 0;
    for (u32 rank = 0; rank < size; ++rank) {
      starts_[rank + 1] = starts_[rank] + bytes_of(rank);
      longest = std::max(longest, bytes(rank));
    }
  }
  void fill(u32 size, size_t bytes) { assign(size, [=](u32) { return bytes; }); }
  void scale(size_t factor) {
    for (u32 rank = 1; rank <= size_; ++rank) starts_[rank] *= factor;
    longest *= factor;
  }

  size_t start(u32 rank) const { return starts_[rank]; }
  size_t bytes(u32 rank) const { return starts_[rank + 1] - starts_[rank]; }
  bool is_even() const { return longest * size_ == starts_[size_]; }
  bool operator==(const Partition& other) const { return std::equal(starts_, starts_ + size_ + 1, other.starts_); }

  size_t longest = 0;

 private:
  u32 size_ = 0;
  size_t few_[kMaxRanks + 1];
  std::vector<size_t> many_;  // across nodes
  size_t* starts_ = few_;
};

// A run of the message, cut into one slice for each rank at multiples of a cache line.
class Chunk {
 public:
  Chunk(size_t start, size_t end, u32 ranks)
      : start_(start), end_(end), stride_(((end - start + ranks - 1) / ranks + 63) / 64 * 64) {}
  size_t start(u32 rank) const { return std::min(start_ + rank * stride_, end_); }
  size_t bytes(u32 rank) const { return start(rank + 1) - start(rank); }

 private:
  size_t start_, end_, stride_;
};

// all_reduce.cpp. With a null target on all ranks but one, it is a reduce.
void all_reduce(const Job& job, size_t bytes);

// direct_collectives.cpp
void reduce(const Job& job, size_t bytes);
void reduce_scatter(const Job& job, const Partition& pieces);
void broadcast(const Job& job, size_t bytes);
void all_gather(const Job& job, const Partition& pieces);  // likewise a gather
void scatter(const Job& job, const Partition& pieces);
void all_to_all(const Job& job, const Partition& sends, const Partition& receives);

// direct_reads.cpp. Whether all of it was read.
bool read_process(int pid, u8* to, const u8* from, size_t bytes);

// Returns false on all ranks if a read fails on any.
bool scatter_directly(const Job& job, const Partition& pieces);

// Words an all_to_all's mismatch of lengths.
void describe_lengths(Report& report, u32 from, u32 to, size_t given, size_t expected);

// symmetric.cpp. Rank r's copy of a region starts at base + r * stride.
struct Region {
  u64 id;
  u8* base;
  size_t stride;
};

// Reduces on the arrays themselves if every rank's are in regions, and says whether it did.
bool reduce_symmetric(const Job& job, const std::vector<Region>& regions, size_t bytes);

// A rank with ordinary arrays spends no step on that question: it says so beside the first data that
// it posts. Call this after that step. If true, a peer has posted no data in it, and all start again.
bool must_post_again(const Job& job);

// Puts private pages in the place of an array in a region, so that no peer reaches it any more. Its
// elements are lost, and the bytes around it are kept.
void take_back(u8* array, size_t bytes);

}  // namespace clique
