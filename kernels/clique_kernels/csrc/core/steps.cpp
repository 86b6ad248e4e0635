#include "core/steps.h"

#include <bit>
#include <cstring>

#include "core/call_log.h"

namespace clique {

void Steps::post(const Signature& call) {
  // A failure is looked for before posting and while waiting, never after: once any rank has
  // finished a step everybody can, whatever that rank does next.
  if (unfinished_ || block.over()) throw Halted{};
  Slot& slot = block.me.slots[++step_ & 1];
  slot.signature = call;
  store_release(slot.step, step_);
  unfinished_ = true;
}

void Steps::wait(const Signature& call, Waiter& waiter) {
  u64 missing = block.peers;
  Asleep asleep(block.me);
  wait_until(
      block, block.header.sleeping, waiter,
      [&] { return !(missing = still_missing(missing, call)); },
      [&](u64 waited_ns) {
        asleep.note(waited_ns);
        say_awaited(block.me, missing);
        give_up_if_hopeless(missing, call, waited_ns);
      });
  unfinished_ = false;
  matched_call_ = call.call;
  block.wake_sleepers();
}

void Steps::check_loans(const Signature& call) {
  fence();
  u64 gone = 0;
  for (u32 rank = 0; rank < block.size; ++rank)
    if (load_acquire(block.ranks[rank].state) != State::ACTIVE) gone |= bit(rank);
  if (gone & block.peers) block.fail(blame(Failure::LOST, gone & block.peers, call));
  if (block.over()) throw Halted{};
}

bool Steps::all_posted() const {
  fence();
  for (u32 rank = 0; rank < block.size; ++rank)
    if (load_acquire(block.ranks[rank].slots[step_ & 1].step) != step_) return false;
  return unfinished_;
}

u64 Steps::still_missing(u64 ranks, const Signature& call) {
  for (u64 rest = ranks; rest; rest &= rest - 1) {
    const u32 peer = std::countr_zero(rest);
    const Slot& slot = block.ranks[peer].slots[step_ & 1];
    if (load_acquire(slot.step) != step_) continue;
    if (std::memcmp(&slot.signature, &call, sizeof call)) mismatch(peer, call, slot.signature);
    ranks &= ~bit(peer);
  }
  return ranks;
}

// Each reason to give up is read before a last look at the slots: a peer may post, and then
// leave, refuse or log its next call, or abort.
void Steps::give_up_if_hopeless(u64 missing, const Signature& call, u64 waited_ns) {
  block.check_lives();
  const bool halted = block.over();
  u64 gone = 0, passed = 0;
  for (u64 rest = missing; rest; rest &= rest - 1) {
    const u32 peer = std::countr_zero(rest);
    if (load_acquire(block.ranks[peer].state) != State::ACTIVE) gone |= bit(peer);
    if (std::max(load_acquire(block.ranks[peer].refused), load_acquire(block.ranks[peer].logged)) <= call.call) continue;
    // Threads log a GPU call, and then take steps in it.
    const Signature theirs = passed_call(block.ranks[peer], call.call);
    if (std::memcmp(&theirs, &call, sizeof call)) passed |= bit(peer);
  }
  if (!(missing = still_missing(missing, call))) return;
  if (halted) throw Halted{};
  for_each_rank(passed & missing, [&](u32 peer) { mismatch(peer, call, passed_call(block.ranks[peer], call.call)); });

  Report report;
  if (gone & missing) {
    report = blame(Failure::LOST, gone & missing, call);
  } else if (waited_ns >= load_acquire(block.me.timeout_ns)) {
    report = blame(Failure::TIMEOUT, culprits_behind(block, missing), call);
    report.waited_ns = waited_ns;
  } else {
    const bool unmatched = missing == block.peers && matched_call_ != call.call;
    if (unmatched && exit_grace_is_over(block, waited_ns)) throw Halted{};
    return;
  }
  block.fail(report);
  throw Halted{};
}

void Steps::mismatch(u32 peer, Signature mine, Signature theirs) {
  if (mine.call > theirs.call) mine = passed_call(block.me, theirs.call);
  if (theirs.call > mine.call) theirs = passed_call(block.ranks[peer], mine.call);
  report_mismatch(block, peer, mine, theirs);
  throw Halted{};
}

}  // namespace clique
