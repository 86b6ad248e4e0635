// Numbers a rank's calls as they are made, and lets them run one at a time in that order, from
// whichever threads. Every method is called with the GIL, which guards the members.
#pragma once

#include <cstring>
#include <set>

#include "core/gil.h"

namespace clique {

// What this thread has submitted. A call that raises before it is counted here has been refused.
struct Submitted {
  u64 count, last_number;
};
inline thread_local Submitted submitted;

class OpSequencer {
 public:
  OpSequencer(Block& block, u64 first) : block_(block), next_(first), serving_(first) {}

  bool idle() const { return next_ == serving_; }
  u64 taken() const { return next_; }
  u64 take() { return ++submitted.count, submitted.last_number = next_++; }

  // After a failure, a number that an interrupt has left unfinished holds nothing up.
  bool at_rest() const { return idle() || (block_.halted() && !runner_); }

  // Returns when every earlier call has finished.
  void await(u64 call) {
    while (serving_ != call) {
      if (block_.halted()) throw Halted{};
      if (runner_ == PyThread_get_thread_ident()) {
        Report report = blame(Failure::ABORTED, bit(block_.rank));
        std::strcpy(report.text, "a signal handler made a call in the middle of another");
        block_.fail(report);
        throw Halted{};
      }
      const u32 seen = bell_;
      sleepers_ = true;
      LazyGilRelease gil;
      gil.before_blocking();
      futex_wait(bell_, seen, kNapNs);
      gil.check_interrupt();
    }
    runner_ = PyThread_get_thread_ident();
  }

  // A call that finishes before its turn has not run, and peers are told so when the turn comes.
  void finish(u64 call) {
    if (call != serving_) return skip(call);
    runner_ = 0;
    ++serving_;
    advance();
  }

  void skip(u64 call) {
    skipped_.insert(call);
    advance();
  }

 private:
  void advance() {
    while (!skipped_.empty() && skipped_.erase(serving_)) {
      store_release(block_.me.refused, ++serving_);
      block_.wake_sleepers();
    }
    if (!sleepers_) return;
    sleepers_ = false;
    store_release(bell_, bell_ + 1);
    futex_wake_all(bell_);
  }

  Block& block_;
  u64 next_, serving_;
  std::set<u64> skipped_;
  unsigned long runner_ = 0;
  u32 bell_ = 0;
  bool sleepers_ = false;
};

}  // namespace clique
