// The collectives in which each byte goes straight from the rank that has it to those that want it.
#include <cstdio>

#include "collectives.h"

namespace clique {
namespace {

// The same stretch of every piece: what one step carries.
struct Window {
  size_t start, width;
  size_t of(size_t piece_bytes) const {
    return piece_bytes > start ? std::min(piece_bytes - start, width) : 0;
  }
};

// A box has one lane that all peers read, or one lane for each. In each step `post(window, box)`
// fills this rank's lanes, and `take(window, lane_of)` reads the lane that each peer has for it.
template <class Post, class Take>
void relay(const Job& job, bool personal, size_t longest, Post post, Take take) {
  const size_t lanes = personal ? job.size() : 1;
  const size_t room = job.tuning.slice_bytes * job.size() / lanes;
  const size_t width = std::min((longest + 15) / 16 * 16, room), box = lanes * width;
  const auto lane_of = [&](u32 peer) {
    return job.steps.inbox(peer, box) + (personal ? job.rank() * width : 0);
  };
  size_t start = 0;
  do {
    const Window window{start, width};
    post(window, job.steps.outbox(box));
    job.step();
    take(window, lane_of);
  } while ((start += width) < longest);
}

// Posts each peer's piece of the source in its lane.
auto deal(const Job& job, const Pieces& pieces) {
  return [&](Window window, u8* box) {
    for (u32 peer = 0; job.source && peer < job.size(); ++peer)
      if (peer != job.rank())
        copy(box + peer * window.width, job.source + pieces.start(peer) + window.start,
             window.of(pieces.bytes(peer)));
  };
}

// Fills each rank's piece of the target from its lane, and this rank's from `own`.
auto collect(const Job& job, const Pieces& pieces, const u8* own) {
  return [&job, &pieces, own](Window window, auto lane_of) {
    for (u32 turn = 0; job.target && turn < job.size(); ++turn) {
      const u32 rank = (job.rank() + turn) % job.size();
      copy(job.target + pieces.start(rank) + window.start,
           turn ? lane_of(rank) : own + window.start, window.of(pieces.bytes(rank)));
    }
  };
}

Pieces only(u32 owner, u32 size, size_t bytes) {
  return Pieces(size, [=](u32 rank) { return rank == owner ? bytes : 0; });
}

const u64* counts_of(const Steps& steps, u32 rank) {
  return reinterpret_cast<const u64*>(steps.inbox(rank, 0));
}

}  // namespace

void reduce_scatter(const Job& job, const Pieces& pieces) {
  const u32 me = job.rank();
  relay(job, true, pieces.longest, deal(job, pieces), [&](Window window, auto lane_of) {
    const size_t bytes = window.of(pieces.bytes(me));
    if (!bytes) return;
    const u8* sources[kMaxRanks];
    for (u32 rank = 0; rank < job.size(); ++rank) sources[rank] = lane_of(rank);
    sources[me] = job.source + pieces.start(me) + window.start;
    u8* const target = job.target + window.start;
    job.loop(sources, job.size(), &target, 1, bytes);
  });
}

// With more than one peer the root would be the bottleneck, so the others share the arithmetic.
void reduce(const Job& job, size_t bytes) {
  if (job.size() > 2 && bytes > job.tuning.one_shot_bytes) all_reduce(job, bytes);
  else reduce_scatter(job, only(job.call.root, job.size(), bytes));
}

void broadcast(const Job& job, size_t bytes) {
  all_gather(job, only(job.call.root, job.size(), bytes));
}

void all_gather(const Job& job, const Pieces& pieces) {
  const bool wanted = job.call.collective != Collective::GATHER || job.rank() != job.call.root;
  const size_t posted = wanted ? pieces.bytes(job.rank()) : 0;
  const auto post = [&](Window window, u8* box) {
    copy(box, job.source + window.start, window.of(posted));
  };
  relay(job, false, pieces.longest, post, collect(job, pieces, job.source));
}

void scatter(const Job& job, const Pieces& pieces) {
  const u32 me = job.rank();
  const Pieces wanted = only(job.call.root, job.size(), pieces.bytes(me));
  const u8* const own = job.source ? job.source + pieces.start(me) : nullptr;
  relay(job, true, pieces.longest, deal(job, pieces), collect(job, wanted, own));
}

void all_to_all(const Job& job, const Pieces& sends, const Pieces& receives) {
  const size_t longest = agree_on_pieces(job, sends, receives);
  const u8* const own = job.source + sends.start(job.rank());
  relay(job, true, longest, deal(job, sends), collect(job, receives, own));
}

size_t sent(const Steps& steps, u32 from, u32 to) { return counts_of(steps, from)[2 * to]; }

size_t agree_on_pieces(const Job& job, const Pieces& sends, const Pieces& receives) {
  static_assert(2 * kMaxRanks * sizeof(u64) <= kInlineBytes);
  u64* const counts = reinterpret_cast<u64*>(job.steps.outbox(0));
  for (u32 rank = 0; rank < job.size(); ++rank)
    counts[2 * rank] = sends.bytes(rank), counts[2 * rank + 1] = receives.bytes(rank);
  job.step();
  size_t longest = 0;
  for (u32 from = 0; from < job.size(); ++from) {
    for (u32 to = 0; to < job.size(); ++to) {
      const size_t given = sent(job.steps, from, to);
      const size_t expected = counts_of(job.steps, to)[2 * from + 1];
      longest = std::max(longest, given);
      if (given == expected) continue;
      Report report = blame(Failure::MISMATCH, bit(from) | bit(to), job.call);
      std::snprintf(report.text, sizeof report.text,
                    "rank %u sends rank %u %zu B, but rank %u expects %zu B", from, to, given, to,
                    expected);
      job.steps.block.fail(report);
      throw Halted{};
    }
  }
  return longest;
}

}  // namespace clique
