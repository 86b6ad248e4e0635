#include "steps.h"

#include <sched.h>

#include <bit>
#include <cstring>

namespace clique {
namespace {

// Waking from a futex takes 50 us or more, so a short wait is better spent yielding.
constexpr u64 kYieldNs = 300'000;

Signature refusal(u64 call) {
  Signature signature{};
  signature.call = call;
  signature.collective = Collective::REFUSED;
  return signature;
}

class Asleep {
 public:
  Asleep(RankBlock& me, u64 since) : me_(me) { store_release(me_.waiting_since_ns, since); }
  ~Asleep() { store_release(me_.waiting_since_ns, 0); }

 private:
  RankBlock& me_;
};

}  // namespace

void Steps::step(const Signature& call, Waiter& waiter) {
  // A failure is looked for before posting and while waiting, never after: once any rank has
  // finished a step everybody can, whatever that rank does next.
  if (block.halted() || load_acquire(block.me.state) != State::ACTIVE) throw Halted{};
  Slot& slot = block.me.slots[++step_ & 1];
  slot.signature = call;
  store_release(slot.step, step_);
  unfinished_ = true;

  u64 missing = still_missing(block.peers, call);
  for (u32 spin = 0; missing && spin < spins; ++spin) {
    relax();
    missing = still_missing(missing, call);
  }
  if (missing) wait_long(missing, call, waiter);
  unfinished_ = false;
  block.wake_sleepers();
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

void Steps::wait_long(u64 missing, const Signature& call, Waiter& waiter) {
  waiter.before_blocking();
  const u64 start = now_ns();
  do {
    sched_yield();
    if (!(missing = still_missing(missing, call))) return;
  } while (now_ns() - start < kYieldNs);

  Asleep asleep(block.me, start);
  for (u64 checked = start;;) {
    store_release(block.header.sleeping, 1);
    fence();
    const u64 now = now_ns();
    give_up_if_hopeless(missing, call, now - start);
    if (!(missing = still_missing(missing, call))) return;
    futex_wait(block.header.sleeping, 1, kNapNs);
    if (!(missing = still_missing(missing, call))) return;
    if (now - checked > 4 * kNapNs) {
      waiter.check_interrupt();
      checked = now;
    }
  }
}

// Each reason to give up is read before a last look at the slots: a peer may post, and then
// leave, refuse its next call or abort.
void Steps::give_up_if_hopeless(u64 missing, const Signature& call, u64 waited_ns) {
  block.check_lives();
  const bool halted = block.halted() || load_acquire(block.me.state) != State::ACTIVE;
  u64 gone = 0, refusing = 0;
  for (u64 rest = missing; rest; rest &= rest - 1) {
    const u32 peer = std::countr_zero(rest);
    if (load_acquire(block.ranks[peer].state) != State::ACTIVE) gone |= bit(peer);
    if (load_acquire(block.ranks[peer].refused) > call.call) refusing |= bit(peer);
  }
  if (!(missing = still_missing(missing, call))) return;
  if (halted) throw Halted{};
  if (refusing & missing) mismatch(std::countr_zero(refusing & missing), call, refusal(call.call));

  Report report;
  if (gone & missing) {
    report = blame(Failure::LOST, gone & missing, call);
  } else if (waited_ns >= load_acquire(block.me.timeout_ns)) {
    report = blame(Failure::TIMEOUT, missing, call);
    report.waited_ns = waited_ns;
  } else {
    return;
  }
  block.fail(report);
  throw Halted{};
}

void Steps::mismatch(u32 peer, Signature mine, Signature theirs) {
  // A rank gets ahead in the numbering only by refusing a call.
  if (mine.call > theirs.call) mine = refusal(theirs.call);
  if (theirs.call > mine.call) theirs = refusal(mine.call);
  Report report = blame(Failure::MISMATCH, bit(peer), mine);
  report.theirs = theirs;
  block.fail(report);
  throw Halted{};
}

}  // namespace clique
