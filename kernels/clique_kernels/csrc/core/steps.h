// The one way in which ranks meet on the host. In a step every rank posts a message and waits for
// all the others', so no rank is ever more than one step ahead, and two buffers a rank suffice:
// what was posted for step s stays readable until its reader posts step s + 1.
#pragma once

#include <cstddef>

#include "core/waiting.h"

namespace clique {

class Steps {
 public:
  Steps(Block& block, u64 first) : block(block), step_(first) {}

  // Messages longer than kInlineBytes go through the arena: two boxes for each rank.
  void use_arena(u8* arena, size_t box_bytes) { arena_ = arena, box_bytes_ = box_bytes; }

  // Where to write the next step's message, and where to read the last step's.
  u8* outbox(size_t bytes) const {
    // After a step that failed, a late peer may still be reading this box, and would succeed.
    if (unfinished_) throw Halted{};
    return box(block.rank, step_ + 1, bytes);
  }
  const u8* inbox(u32 rank, size_t bytes) const { return box(rank, step_, bytes); }

  // A part of an inbox that has no other reader may be overwritten, and is then in its owner's
  // outbox after the next step. That spares moving the cache lines back before they are written.
  u8* reply_box(u32 rank, size_t bytes) const { return box(rank, step_, bytes); }

  // In a clique of two, each rank gets the arena's box that it has just read, to write in two
  // steps from now: it holds those cache lines, which can halve the time of a call. Both call
  // this after the same step, having finished with their inboxes and written no reply.
  void trade_boxes() { traded_[step_ & 1] ^= block.size == 2; }

  // Posts the outbox and waits until every rank has posted for the same call.
  void step(const Signature& call, Waiter& waiter) { post(call), wait(call, waiter); }

  // The halves of a step, for a rank that has work of its own to do between them.
  void post(const Signature& call);
  void wait(const Signature& call, Waiter& waiter);

  // Call after using peers' own arrays, which they have lent until the next step. One that has
  // left meanwhile may have posted that step, and have reused its array.
  void check_loans(const Signature& call);

  // After a step that has failed: whether a peer may have finished it all the same.
  bool all_posted() const;

  Block& block;

 private:
  u8* box(u32 rank, u64 step, size_t bytes) const {
    if (bytes <= kInlineBytes) return block.ranks[rank].slots[step & 1].data;
    return arena_ + (2 * (rank ^ traded_[step & 1]) + (step & 1)) * box_bytes_;
  }
  u64 still_missing(u64 ranks, const Signature& call);
  void give_up_if_hopeless(u64 missing, const Signature& call, u64 waited_ns);
  [[noreturn]] void mismatch(u32 peer, Signature mine, Signature theirs);

  u64 step_;
  u64 matched_call_ = ~0ull;  // the last in which a step has finished
  bool traded_[2] = {};
  bool unfinished_ = false;
  u8* arena_ = nullptr;
  size_t box_bytes_ = 0;
};

}  // namespace clique
