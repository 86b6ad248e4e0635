#include "shm/collectives.h"

namespace clique {
namespace {

// Every rank posts all its data and combines everybody's.
void one_shot(const Job& job, size_t bytes) {
  copy(job.steps.outbox(bytes), job.source, bytes);
  job.step();
  const u8* sources[kMaxRanks];
  for (u32 rank = 0; rank < job.size(); ++rank) sources[rank] = job.steps.inbox(rank, bytes);
  sources[job.rank()] = job.source;
  if (job.target) job.loop(sources, job.size(), &job.target, 1, bytes);
  job.steps.trade_boxes();
}

// Each rank combines its slice of a chunk, and the others copy the result. One step carries both
// halves: in a rank's box, the place of peer p holds p's slice of the next chunk, and the rank's
// own place holds its result for the chunk before. With one peer, the result is a reply instead.
void two_shot(const Job& job, size_t bytes) {
  Steps& steps = job.steps;
  const u32 me = job.rank(), size = job.size();
  const size_t slice = job.tuning.slice_bytes, box = slice * size;
  const bool pair = size == 2;
  const Copy deliver = job.target == job.source ? copy : copy_for(bytes * size);
  Chunk before(0, 0, size);
  for (size_t start = 0;; start = std::min(start + box, bytes)) {
    const Chunk chunk(start, std::min(start + box, bytes), size);
    for (u32 turn = 1; turn < size; ++turn) {
      const u32 peer = (me + turn) % size;
      copy(steps.outbox(box) + peer * slice, job.source + chunk.start(peer), chunk.bytes(peer));
    }
    job.step();
    job.wrote = job.target;
    for (u32 turn = 1; job.target && turn < size; ++turn) {
      const u32 peer = (me + turn) % size;
      const u8* const results = pair ? steps.outbox(box) : steps.inbox(peer, box);
      deliver(job.target + before.start(peer), results + peer * slice, before.bytes(peer));
    }
    if (start == bytes) return;

    const u8* sources[kMaxRanks];
    for (u32 rank = 0; rank < size; ++rank) sources[rank] = steps.inbox(rank, box) + me * slice;
    sources[me] = job.source + chunk.start(me);
    u8* targets[2] = {(pair ? steps.reply_box(1 - me, box) : steps.outbox(box)) + me * slice};
    const bool at_once = job.target && deliver == copy;
    if (at_once) targets[1] = job.target + chunk.start(me);
    job.loop(sources, size, targets, at_once ? 2 : 1, chunk.bytes(me));
    if (job.target && !at_once) deliver(job.target + chunk.start(me), targets[0], chunk.bytes(me));
    before = chunk;
  }
}

}  // namespace

void all_reduce(const Job& job, size_t bytes) {
  if (bytes <= job.tuning.one_shot_bytes) one_shot(job, bytes);
  else two_shot(job, bytes);
}

}  // namespace clique
