#include "shm/collectives.h"

namespace clique {
namespace {

// Every rank posts all its data and combines everybody's.
void one_shot(const Job& job, size_t bytes) {
  copy(job.steps.outbox(bytes), job.source, bytes);
  job.step();
  if (must_post_again(job)) return one_shot(job, bytes);
  const u8* sources[kMaxRanks];
  for (u32 rank = 0; rank < job.size(); ++rank) sources[rank] = job.steps.inbox(rank, bytes);
  sources[job.rank()] = job.source;
  // A loop with much arithmetic has few cache misses in flight, so a lone peer's lines are asked for first.
  if (job.size() == 2 && job.steps.block.spins)
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(sources[1 - job.rank()] + at);
  if (job.target) job.loop(sources, job.size(), &job.target, 1, bytes);
  job.steps.trade_boxes();
}

// Each rank combines its slice of a chunk. In a rank's box, the lane of peer p holds p's slice, and
// p replies with the result in the same lane, whose cache lines it has just fetched. Two chunks are
// under way at once, so there is one step for each.
void two_shot(const Job& job, size_t bytes) {
  Steps& steps = job.steps;
  const u32 me = job.rank(), size = job.size();
  const size_t slice = job.tuning.slice_bytes, box = slice * size;
  const Copy deliver = job.target == job.source ? copy : copy_for(bytes * size);
  const auto chunk_at = [&](size_t start) { return Chunk(std::min(start, bytes), std::min(start + box, bytes), size); };

  const auto refill_lanes = [&](const Chunk& done, const Chunk& next) {
    for (u32 turn = 1; turn < size; ++turn) {
      const u32 peer = (me + turn) % size;
      u8* const lane = steps.outbox(box) + peer * slice;
      const u8* const from = job.source + next.start(peer);
      size_t swapped = 0;
      if (job.target) {
        u8* const to = job.target + done.start(peer);
        if (deliver == copy) swapped = swap_through(lane, to, from, std::min(done.bytes(peer), next.bytes(peer)));
        deliver(to + swapped, lane + swapped, done.bytes(peer) - swapped);
      }
      copy(lane + swapped, from + swapped, next.bytes(peer) - swapped);
    }
  };
  const auto reply = [&](const Chunk& chunk) {
    const u8* sources[kMaxRanks];
    u8* targets[kMaxRanks];
    for (u32 rank = 0; rank < size; ++rank) sources[rank] = targets[rank] = steps.reply_box(rank, box) + me * slice;
    sources[me] = job.source + chunk.start(me);
    u8* const own = job.target ? job.target + chunk.start(me) : nullptr;
    if (job.call.collective == Collective::REDUCE)
      return job.loop(sources, size, own ? &own : &targets[job.call.root], 1, chunk.bytes(me));
    const bool at_once = own && (deliver == copy || size == 1);
    targets[me] = at_once ? own : targets[size - 1];
    job.loop(sources, size, targets, at_once ? size : size - 1, chunk.bytes(me));
    if (own && !at_once) deliver(own, targets[0], chunk.bytes(me));
  };

  Chunk before(0, 0, size);
  refill_lanes(before, chunk_at(0));
  for (size_t start = 0;; start += box) {
    job.step();
    if (must_post_again(job)) return two_shot(job, bytes);
    job.wrote = job.target;
    const Chunk chunk = chunk_at(start);
    if (start < bytes) reply(chunk);
    refill_lanes(before, chunk_at(start + box));
    if (start >= bytes) return;
    before = chunk;
  }
}

}  // namespace

void all_reduce(const Job& job, size_t bytes) {
  if (bytes <= job.tuning.one_shot_bytes) one_shot(job, bytes);
  else two_shot(job, bytes);
}

}  // namespace clique
