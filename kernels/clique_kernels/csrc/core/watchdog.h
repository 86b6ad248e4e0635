// One thread for all of a process's ranks, which notices deaths and enforces the timeout on gates.
// It needs neither the daemon nor the GIL, which a rank blocked in a CUDA call may hold.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/gate_timer.h"

namespace clique {

// A rank that the watchdog looks after. The GIL must be held to make or destroy one.
class Watched {
 public:
  // `processes` names each rank's process. The pidfds, by rank, are borrowed for the call. A
  // process needs none if another clique has brought it.
  Watched(Block& block, std::vector<u64> processes, const std::map<u32, int>& pidfds);
  Watched(const Watched&) = delete;
  ~Watched();

  // From now on the watchdog also looks at the control block, on behalf of GPU work.
  void watch_device();

  // In a forked child, which has no such thread. Those that it has inherited must never be
  // destroyed.
  static void forget_all();

 private:
  friend class Watchdog;

  Block& block_;
  const std::vector<u64> processes_;
  std::optional<GateTimer> gates_;
};

}  // namespace clique
