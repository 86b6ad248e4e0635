// Watches a rank's queued GPU work: compares its calls with the peers', and enforces the timeout on
// streams that wait at gates, which have none of their own.
#pragma once

#include "core/p2p_timer.h"

namespace clique {

class GateTimer {
 public:
  static constexpr int kTickMs = 10;

  explicit GateTimer(Block& block) : block_(block), p2p_(block) {}

  // Call every kTickMs. It also gives the rank's spinning kernels the time.
  void tick();

 private:
  void force_gates();
  void check_log();
  void check_gates();
  void give_up_after(u64 waited_ns, u32 tag, u64 absent, u64 gone);

  Block& block_;
  P2pTimer p2p_;
  u64 round_ = 0, since_ns_ = 0;  // the round at which this rank's stream was first seen waiting
  u64 compared_ = 0;  // the number of the first call that some peer has yet to make
  u64 late_since_ns_ = 0, halted_ns_ = 0, worker_seen_ns_ = 0;
  u32 worker_clock_ = 0;
};

}  // namespace clique
