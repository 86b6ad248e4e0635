// Reductions on memory that every rank maps: each rank combines its slice straight from all the
// inputs, and the others copy the result from its box. No rank writes another's array, since one
// that is stopped could go on doing so after the others have left it behind.
#include "collectives.h"

namespace clique {
namespace {

// Region 0 is memory that peers cannot reach.
struct Place {
  u64 region, offset;
};

Place place_of(const std::vector<Region>& regions, u32 rank, const u8* array, size_t bytes) {
  for (const Region& region : regions) {
    const u8* const own = region.base + rank * region.stride;
    if (array >= own && array + bytes <= own + region.stride) return {region.id, u64(array - own)};
  }
  return {0, 0};
}

u8* address_of(const std::vector<Region>& regions, u32 rank, Place place) {
  for (const Region& region : regions)
    if (region.id == place.region) return region.base + rank * region.stride + place.offset;
  return nullptr;
}

}  // namespace

bool reduce_symmetric(const Job& job, const std::vector<Region>& regions, size_t bytes) {
  Steps& steps = job.steps;
  const u32 me = job.rank(), size = job.size();
  const Place own = place_of(regions, me, job.source, bytes);
  std::memcpy(steps.outbox(sizeof own), &own, sizeof own);
  job.step();
  const u8* inputs[kMaxRanks];
  for (u32 rank = 0; rank < size; ++rank) {
    const Place& place = *reinterpret_cast<const Place*>(steps.inbox(rank, sizeof own));
    if (!place.region) return false;
    inputs[rank] = address_of(regions, rank, place);
  }

  const size_t box = job.tuning.slice_bytes * size, width = job.tuning.slice_bytes * std::min(size, 2u) * size;
  const Copy deliver = job.target == job.source ? copy : copy_for(bytes * size);
  for (size_t start = 0; start < bytes; start += width) {
    const Chunk chunk(start, std::min(start + width, bytes), size);
    const u8* sources[kMaxRanks];
    for (u32 rank = 0; rank < size; ++rank) sources[rank] = inputs[rank] + chunk.start(me);
    u8* targets[2] = {steps.outbox(box), job.target ? job.target + chunk.start(me) : nullptr};
    job.wrote = job.target;
    job.loop(sources, size, targets, job.target ? 2 : 1, chunk.bytes(me));
    steps.check_loans(job.call);
    job.step();
    for (u32 turn = 1; job.target && turn < size; ++turn) {
      const u32 peer = (me + turn) % size;
      deliver(job.target + chunk.start(peer), steps.inbox(peer, box), chunk.bytes(peer));
    }
  }
  return true;
}

}  // namespace clique
