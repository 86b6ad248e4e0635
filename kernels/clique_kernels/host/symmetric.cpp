// Reductions on memory that every rank maps: each rank combines its slice of all the inputs and
// writes it to all the outputs. Nothing is staged.
#include "collectives.h"

namespace clique {
namespace {

// Region 0 is memory that peers cannot reach; kNothing stands for an output that is not wanted.
struct Place {
  u64 region, offset;
};
constexpr u64 kNothing = ~0ull;

Place place_of(const std::vector<Region>& regions, u32 rank, const u8* array, size_t bytes) {
  if (!array) return {kNothing, 0};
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
  const Place own[] = {place_of(regions, job.rank(), job.source, bytes),
                       place_of(regions, job.rank(), job.target, bytes)};
  std::memcpy(job.steps.outbox(sizeof own), own, sizeof own);
  job.step();

  const Chunk whole(0, bytes, job.size());
  const size_t start = whole.start(job.rank());
  const u8* sources[kMaxRanks];
  u8* targets[kMaxRanks];
  u32 target_count = 0;
  for (u32 rank = 0; rank < job.size(); ++rank) {
    const auto* places = reinterpret_cast<const Place*>(job.steps.inbox(rank, sizeof own));
    if (!places[0].region || !places[1].region) return false;
    sources[rank] = address_of(regions, rank, places[0]) + start;
    if (places[1].region != kNothing)
      targets[target_count++] = address_of(regions, rank, places[1]) + start;
  }
  // A rank that was stopped must not wake up and go on writing into arrays that peers now reuse.
  constexpr size_t kStretch = 64 << 10;
  for (size_t left = whole.bytes(job.rank()); left;) {
    const size_t stretch = std::min(left, kStretch);
    job.steps.check_loans(job.call);
    job.loop(sources, job.size(), targets, target_count, stretch);
    for (u32 rank = 0; rank < job.size(); ++rank) sources[rank] += stretch;
    for (u32 index = 0; index < target_count; ++index) targets[index] += stretch;
    left -= stretch;
  }
  job.steps.check_loans(job.call);
  job.step();
  return true;
}

}  // namespace clique
