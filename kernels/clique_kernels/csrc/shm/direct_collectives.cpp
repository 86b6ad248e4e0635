// The collectives in which each byte goes straight from the rank that has it to those that want it.
#include <cstdio>

#include "shm/collectives.h"

namespace clique {
namespace {

// Carries pieces between ranks, the same stretch of every piece in each step. A rank's box has one
// lane that all peers read, or a lane for each. Where a lane has one reader, the two ranks take
// turns at writing it: every other step is a reply.
class Relay {
 public:
  enum Lanes { kCommon, kPersonal };

  // `longest` is the same on all ranks.
  Relay(const Job& job, Lanes lanes, size_t longest)
      : job_(job),
        personal_(lanes == kPersonal),
        width_(std::min((longest + 15) / 16 * 16, room())),
        box_(width_ * (personal_ ? job.size() : 1)) {}

  size_t start() const { return start_; }
  size_t bytes(size_t piece) const { return piece > start_ ? std::min(piece - start_, width_) : 0; }

  // Before the step.
  void post(u32 peer, const u8* piece, size_t length) const {
    u8* const lane = replying_ ? job_.steps.reply_box(peer, box_) + place(job_.rank())
                               : job_.steps.outbox(box_) + place(peer);
    copy(lane, piece + start_, bytes(length));
  }

  // After the step.
  const u8* from(u32 peer) const {
    return replying_ ? job_.steps.outbox(box_) + place(peer)
                     : job_.steps.inbox(peer, box_) + place(job_.rank());
  }

  // Moves on to the next stretch, if a piece of this length has one.
  bool advance(size_t longest) {
    const bool more = (start_ += width_) < longest;
    if (!more && !replying_) job_.steps.trade_boxes();
    replying_ = !replying_ && (personal_ || job_.size() == 2);
    return more;
  }

 private:
  // Short steps let a reader start early. Ranks that take turns on a core pay a switch for each, so
  // a broadcast, which fills one lane only, has a longer one there.
  size_t room() const {
    const size_t slice = job_.tuning.slice_bytes;
    if (job_.call.collective != Collective::BROADCAST || job_.steps.block.spins) return slice;
    return std::min<size_t>(slice * job_.size(), 256 << 10);
  }
  // Two ranks use the same place, so that a box that they trade is written where it was read.
  size_t place(u32 reader) const { return personal_ && job_.size() > 2 ? reader * width_ : 0; }

  const Job& job_;
  const bool personal_;
  const size_t width_, box_;
  size_t start_ = 0;
  bool replying_ = false;
};

// Posts each peer's piece of the source.
void deal(const Job& job, const Relay& relay, const Partition& pieces) {
  for (u32 turn = 1; job.source && turn < job.size(); ++turn) {
    const u32 peer = (job.rank() + turn) % job.size();
    relay.post(peer, job.source + pieces.start(peer), pieces.bytes(peer));
  }
}

// Takes the step, and fills the target's pieces: this rank's from `own`, the others from lanes.
template <class Check = void (*)()>
void collect(const Job& job, const Relay& relay, const Partition& pieces, const u8* own,
             Check check = [] {}) {
  const u32 me = job.rank(), size = job.size();
  // In place, the target's lines have just been read.
  const bool cached = job.call.collective == Collective::ALL_TO_ALL && job.target == job.source;
  const Copy deliver = cached ? copy : copy_for(pieces.start(size) * size);
  const auto fill = [&](u32 rank, const u8* from) {
    deliver(job.target + pieces.start(rank) + relay.start(), from, relay.bytes(pieces.bytes(rank)));
  };
  job.steps.post(job.call);
  if (job.target && own) fill(me, own + relay.start());  // while the peers arrive
  job.steps.wait(job.call, job.waiter);
  check();
  job.wrote = job.target;
  for (u32 turn = 1; job.target && turn < size; ++turn)
    fill((me + turn) % size, relay.from((me + turn) % size));
}

Partition only(u32 owner, u32 size, size_t bytes) {
  return Partition(size, [=](u32 rank) { return rank == owner ? bytes : 0; });
}

const u64* counts_of(const Steps& steps, u32 rank) {
  return reinterpret_cast<const u64*>(steps.inbox(rank, 0));
}

void post_counts(const Job& job, const Partition& sends, const Partition& receives) {
  static_assert(2 * kMaxRanks * sizeof(u64) <= kInlineBytes);
  u64* const counts = reinterpret_cast<u64*>(job.steps.outbox(0));
  for (u32 rank = 0; rank < job.size(); ++rank)
    counts[2 * rank] = sends.bytes(rank), counts[2 * rank + 1] = receives.bytes(rank);
}

// Returns the longest piece of any rank.
size_t check_counts(const Job& job) {
  size_t longest = 0;
  for (u32 from = 0; from < job.size(); ++from) {
    for (u32 to = 0; to < job.size(); ++to) {
      const size_t given = counts_of(job.steps, from)[2 * to];
      const size_t expected = counts_of(job.steps, to)[2 * from + 1];
      longest = std::max(longest, given);
      if (given == expected) continue;
      Report report = blame(Failure::MISMATCH, bit(from) | bit(to), job.call);
      describe_lengths(report, from, to, given, expected);
      job.steps.block.fail(report);
      throw Halted{};
    }
  }
  return longest;
}

}  // namespace

void reduce_scatter(const Job& job, const Partition& pieces) {
  const u32 me = job.rank();
  Relay relay(job, Relay::kPersonal, pieces.longest);
  do {
    deal(job, relay, pieces);
    job.step();
    if (must_post_again(job)) return reduce_scatter(job, pieces);
    const size_t bytes = relay.bytes(pieces.bytes(me));
    if (!bytes) continue;
    const u8* sources[kMaxRanks];
    for (u32 rank = 0; rank < job.size(); ++rank) sources[rank] = relay.from(rank);
    sources[me] = job.source + pieces.start(me) + relay.start();
    u8* const target = job.target + relay.start();
    job.wrote = true;
    job.loop(sources, job.size(), &target, 1, bytes);
  } while (relay.advance(pieces.longest));
}

// With more than one peer the root would be the bottleneck, so the others share the arithmetic.
void reduce(const Job& job, size_t bytes) {
  if (job.size() > 2 && bytes > job.tuning.one_shot_bytes) all_reduce(job, bytes);
  else reduce_scatter(job, only(job.call.root, job.size(), bytes));
}

void broadcast(const Job& job, size_t bytes) {
  all_gather(job, only(job.call.root, job.size(), bytes));
}

void all_gather(const Job& job, const Partition& pieces) {
  const u32 me = job.rank(), next = (me + 1) % job.size();
  const bool gathering_here = job.call.collective == Collective::GATHER && me == job.call.root;
  Relay relay(job, Relay::kCommon, pieces.longest);
  do {
    if (next != me && !gathering_here) relay.post(next, job.source, pieces.bytes(me));
    collect(job, relay, pieces, job.source);
  } while (relay.advance(pieces.longest));
}

void scatter(const Job& job, const Partition& pieces) {
  if (pieces.start(job.size()) >= job.tuning.direct_bytes && scatter_directly(job, pieces)) return;
  const u32 me = job.rank();
  const Partition wanted = only(job.call.root, job.size(), pieces.bytes(me));
  Relay relay(job, Relay::kPersonal, pieces.longest);
  do {
    deal(job, relay, pieces);
    collect(job, relay, wanted, job.source ? job.source + pieces.start(me) : nullptr);
  } while (relay.advance(pieces.longest));
}

// No rank knows the longest piece until the first step, which has the counts beside its flag.
void all_to_all(const Job& job, const Partition& sends, const Partition& receives) {
  const u32 me = job.rank();
  const bool own_fits = sends.bytes(me) == receives.bytes(me);  // it is copied before the check
  const u8* const own = own_fits ? job.source + sends.start(me) : nullptr;
  Relay relay(job, Relay::kPersonal, job.tuning.slice_bytes);
  size_t longest = 0;
  post_counts(job, sends, receives);
  do {
    deal(job, relay, sends);
    collect(job, relay, receives, own, [&] {
      if (!relay.start()) longest = check_counts(job);
    });
  } while (relay.advance(longest));
}

void describe_lengths(Report& report, u32 from, u32 to, size_t given, size_t expected) {
  std::snprintf(report.text, sizeof report.text, "rank %u sends rank %u %zu B, but rank %u expects %zu B", from, to,
                given, to, expected);
}

}  // namespace clique
