// How a rank waits: it spins briefly, then yields, then sleeps.
#pragma once

#include <sched.h>

#include <bit>

#include "core/block.h"
#include "core/clock.h"

namespace clique {

// Thrown when the clique has failed, or this rank has closed. Block::failure_report says which.
struct Halted {};

// What the embedding program does about waits.
class Waiter {
 public:
  virtual void before_blocking() {}
  virtual void check_interrupt() {}  // may throw
};

// The longest sleep: it bounds how late a rank sees what nobody wakes it for.
constexpr u64 kNapNs = 10'000'000;

// Waking from a futex takes 50 us or more, so a short wait is better spent yielding.
constexpr u64 kYieldNs = 300'000;

// Returns when `done()` does. Before each nap it calls `check(waited_ns)`, which throws to give up.
// Whoever makes `done` true must then `wake` the bell.
template <class Done, class Check>
void wait_until(Block& block, u32& bell, Waiter& waiter, Done done, Check check) {
  if (done()) return;
  for (u32 spin = 0; spin < block.spins; ++spin) {
    relax();
    if (done()) return;
  }
  waiter.before_blocking();
  const u64 start = now_ns();
  do {
    sched_yield();
    if (done()) return;
  } while (now_ns() - start < kYieldNs);

  const u64 asleep_since = awake_ns();
  for (u64 checked = asleep_since;;) {
    store_release(bell, 1);
    fence();
    const u64 now = awake_ns();
    check(now - asleep_since + kYieldNs);
    if (done()) return;
    futex_wait(bell, 1, kNapNs);
    if (done()) return;
    if (now - checked > 4 * kNapNs) {
      waiter.check_interrupt();
      checked = now;
    }
  }
}

// An exiting process waits this long for a peer to match a call, and then drops it.
inline bool exit_grace_is_over(const Block& block, u64 waited_ns) {
  constexpr u64 kGraceNs = 700'000'000;
  const u64 since = load_acquire(block.exiting_since_ns);
  return since && std::min(waited_ns, awake_ns() - since) >= kGraceNs;
}

// Call before each nap, so that peers can tell a rank that waits from one that is stuck or stopped.
inline void say_awaited(RankBlock& me, u64 ranks) {
  store_release(me.awaited, ranks);
  store_release(me.awaited_ns, now_ns());
}

// A timeout's culprits are left out of `shrink`, so it blames the ranks at the ends of the chains
// of waits that start with `awaited`. Where all of them wait for each other, it blames `awaited`.
inline u64 culprits_behind(const Block& block, u64 awaited) {
  constexpr u64 kRecentNs = 250'000'000;
  u64 seen = bit(block.rank), ends = 0;
  for (u64 next = awaited & ~seen; next; next &= ~seen) {
    const u32 rank = std::countr_zero(next);
    const RankBlock& peer = block.ranks[rank];
    const bool recent = load_acquire(peer.awaited_ns) + kRecentNs > now_ns();
    const u64 theirs = recent ? load_acquire(peer.awaited) & (block.peers | bit(block.rank)) : 0;
    if (!theirs) ends |= bit(rank);
    seen |= bit(rank), next |= theirs;
  }
  return ends ? ends : awaited;
}

// Shows `clique status` that a call is asleep, from `note` to the end of the scope.
class Asleep {
 public:
  explicit Asleep(RankBlock& me) : me_(me) {}
  ~Asleep() {
    if (!noted_) return;
    show(0, 0);
    store_release(me_.awaited, 0);
  }
  void note(u64 waited_ns, u32 waiting_for = 0) {
    noted_ = true;
    show(now_ns() - waited_ns, waiting_for);
  }

 private:
  void show(u64 since_ns, u32 waiting_for) {
    store_release(me_.waiting_for, waiting_for);
    store_release(me_.waiting_since_ns, since_ns);
  }

  RankBlock& me_;
  bool noted_ = false;
};

}  // namespace clique
