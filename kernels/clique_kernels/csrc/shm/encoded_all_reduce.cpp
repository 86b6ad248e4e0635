// A two-shot all-reduce in which both halves travel as LogFMT-10. A rank decodes its own messages
// like anybody's, so all get the same bits, and those do not depend on how the array was sliced.
#include "shm/codec.h"

namespace clique {

void all_reduce_encoded(const Job& job, size_t count, Tally& tally) {
  const CodecLoops& loops = *codec_loops();
  Steps& steps = job.steps;
  const u32 me = job.rank(), size = job.size(), codec = job.call.codec;
  const size_t slice = job.tuning.slice_bytes, box = slice * size;
  const size_t most = slice / (kMetaBytes + kRawBytes) * kGroup * size;
  size_t done = 0;
  do {
    const size_t end = std::min(done + most, count);
    const size_t each = (end - done + kGroup * size - 1) / (kGroup * size) * kGroup;
    const auto start = [&](u32 rank) { return std::min(done + rank * each, end); };
    const auto length = [&](u32 rank) { return start(rank + 1) - start(rank); };

    for (u32 rank = 0; rank < size; ++rank) {
      u8* const wire = steps.outbox(box) + rank * slice;
      tally.add(length(rank), loops.encode(job.source + 2 * start(rank), length(rank), codec, wire));
    }
    job.step();
    job.wrote = true;

    Term terms[kMaxRanks];
    for (u32 rank = 0; rank < size; ++rank) terms[rank] = {steps.inbox(rank, box) + me * slice, 1};
    Mixture sum{terms, size};
    if (job.call.op == Op::AVG) sum.divisor = size;
    loops.mix(sum, length(me), codec, job.target + 2 * start(me));
    loops.encode(job.target + 2 * start(me), length(me), codec, steps.outbox(box));
    job.step();

    for (u32 rank = 0; rank < size; ++rank) {
      Term result{steps.inbox(rank, box), 1};
      loops.mix({&result, 1}, length(rank), codec, job.target + 2 * start(rank));
    }
    done = end;
  } while (done < count);
}

}  // namespace clique
