// How a rank waits: it spins briefly, then yields, then sleeps.
#pragma once

#include <sched.h>

#include "block.h"

namespace clique {

// Thrown when the clique has failed, or this rank has closed. Block::verdict says which.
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

  for (u64 checked = start;;) {
    store_release(bell, 1);
    fence();
    const u64 now = now_ns();
    check(now - start);
    if (done()) return;
    futex_wait(bell, 1, kNapNs);
    if (done()) return;
    if (now - checked > 4 * kNapNs) {
      waiter.check_interrupt();
      checked = now;
    }
  }
}

// Shows `clique status` that a call is asleep, from `note` to the end of the scope.
class Asleep {
 public:
  explicit Asleep(RankBlock& me) : me_(me) {}
  ~Asleep() {
    if (noted_) show(0, 0);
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
