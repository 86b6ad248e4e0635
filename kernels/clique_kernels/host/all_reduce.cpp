#include "all_reduce.h"

#include <algorithm>
#include <cstring>

namespace clique {
namespace {

// Every rank posts all its data and combines everybody's.
void one_shot(Steps& steps, const Signature& call, Waiter& waiter, Loop loop, const u8* source,
              u8* target, size_t bytes) {
  const Block& block = steps.block;
  if (bytes) std::memcpy(steps.outbox(bytes), source, bytes);
  steps.step(call, waiter);
  const u8* sources[kMaxRanks];
  for (u32 rank = 0; rank < block.size; ++rank) sources[rank] = steps.inbox(rank, bytes);
  sources[block.rank] = source;
  loop(sources, block.size, &target, 1, bytes);
}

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

// Each rank combines its slice of a chunk, and the others copy the result. One step carries both
// halves: in a rank's box, the place of peer p holds p's slice of the next chunk, and the rank's
// own place holds its result for the chunk before.
void two_shot(Steps& steps, const Signature& call, Waiter& waiter, size_t slice, Loop loop,
              const u8* source, u8* target, size_t bytes) {
  const u32 me = steps.block.rank, size = steps.block.size;
  const size_t box = slice * size;
  Chunk before(0, 0, size);
  for (size_t start = 0;; start = std::min(start + box, bytes)) {
    const Chunk chunk(start, std::min(start + box, bytes), size);
    for (u32 turn = 1; turn < size; ++turn) {
      const u32 peer = (me + turn) % size;
      std::memcpy(steps.outbox(box) + peer * slice, source + chunk.start(peer), chunk.bytes(peer));
    }
    steps.step(call, waiter);
    for (u32 turn = 1; turn < size; ++turn) {
      const u32 peer = (me + turn) % size;
      std::memcpy(target + before.start(peer), steps.inbox(peer, box) + peer * slice,
                  before.bytes(peer));
    }
    if (start == bytes) return;

    const u8* sources[kMaxRanks];
    for (u32 rank = 0; rank < size; ++rank) sources[rank] = steps.inbox(rank, box) + me * slice;
    sources[me] = source + chunk.start(me);
    u8* const targets[] = {target + chunk.start(me), steps.outbox(box) + me * slice};
    loop(sources, size, targets, 2, chunk.bytes(me));
    before = chunk;
  }
}

}  // namespace

void all_reduce(Steps& steps, const Signature& call, Waiter& waiter, const Tuning& tuning,
                Loop loop, const u8* source, u8* target, size_t bytes) {
  if (bytes <= tuning.one_shot_bytes) one_shot(steps, call, waiter, loop, source, target, bytes);
  else two_shot(steps, call, waiter, tuning.slice_bytes, loop, source, target, bytes);
}

}  // namespace clique
