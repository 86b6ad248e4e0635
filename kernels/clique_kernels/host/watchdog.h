// A thread that notices deaths and times out the gates. It needs neither the daemon nor the GIL,
// which a rank blocked in a CUDA call may hold.
#pragma once

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "block.h"

namespace clique {

class Watchdog {
 public:
  using Pidfds = std::vector<std::pair<u32, int>>;  // rank, descriptor

  // Borrows the descriptors.
  Watchdog(Block& block, Pidfds pidfds);
  ~Watchdog();

  // From now on also looks at the control block every few milliseconds, on behalf of GPU work.
  void watch_device();

 private:
  void run();
  void check_gates();
  void give_up_after(u64 waited_ns, u32 ticket, u64 absent, u64 gone);
  void check_lane();
  void nudge();

  Block& block_;
  const Pidfds pidfds_;
  const int event_;
  std::atomic<bool> stopping_ = false, device_ = false;
  u64 round_ = 0, since_ns_ = 0;  // the round at which this rank's stream was first seen waiting
  u64 lane_since_ns_ = 0;
  std::thread thread_;
};

}  // namespace clique
