// Reductions on memory that every rank maps: each rank combines its slice of all the inputs and
// writes it to all the outputs. Nothing is staged.
//
// A rank can be stopped between any check and its next write, and wake after the others have gone
// on. So a rank whose call fails takes its output back: see `take_back`.
#include <sys/mman.h>

#include <new>
#include <utility>

#include "shm/collectives.h"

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

bool are_symmetric(const Place* places) { return places[0].region && places[1].region; }

const Place* places_of(const Job& job, u32 rank) { return reinterpret_cast<const Place*>(job.steps.inbox(rank, 0)); }

}  // namespace

bool must_post_again(const Job& job) {
  if (!std::exchange(job.posted_places, false)) return false;
  for (u32 rank = 0; rank < job.size(); ++rank)
    if (are_symmetric(places_of(job, rank))) return true;
  return false;
}

bool reduce_symmetric(const Job& job, const std::vector<Region>& regions, size_t bytes) {
  const Place own[] = {place_of(regions, job.rank(), job.source, bytes),
                       place_of(regions, job.rank(), job.target, bytes)};
  std::memcpy(job.steps.outbox(sizeof own), own, sizeof own);
  if (!are_symmetric(own)) return job.posted_places = true, false;
  job.lent = own[1].region != kNothing;
  job.step();

  const Chunk whole(0, bytes, job.size());
  const size_t start = whole.start(job.rank());
  const u8* sources[kMaxRanks];
  u8* targets[kMaxRanks];
  u32 target_count = 0;
  for (u32 rank = 0; rank < job.size(); ++rank) {
    const Place* const places = places_of(job, rank);
    if (!are_symmetric(places)) return job.lent = false;
    sources[rank] = address_of(regions, rank, places[0]) + start;
    if (places[1].region != kNothing)
      targets[target_count++] = address_of(regions, rank, places[1]) + start;
  }
  job.wrote = job.target;
  job.steps.check_loans(job.call);
  job.loop(sources, job.size(), targets, target_count, whole.bytes(job.rank()));
  job.steps.check_loans(job.call);
  job.step();
  return true;
}

void take_back(u8* array, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), head = reinterpret_cast<size_t>(array) % page;
  const size_t length = (head + bytes + page - 1) / page * page;
  void* const fresh = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fresh == MAP_FAILED) throw std::bad_alloc();
  std::memcpy(fresh, array - head, head);
  std::memcpy(static_cast<u8*>(fresh) + head + bytes, array + bytes, length - head - bytes);
  if (mremap(fresh, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, array - head) == MAP_FAILED)
    throw std::bad_alloc();
}

}  // namespace clique
