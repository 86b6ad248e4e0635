// The watchdog's care of a rank's GPU messages: it enforces the timeout on their gates, and after a
// failure opens them.
#pragma once

#include <vector>

#include "core/block.h"

namespace clique {

// In a slot's `done`: more than any serial number, so the gate is open.
constexpr u64 kForced = 1ull << 62;
// In its `awaited`: the watchdog has seen this wait. A replay's next wait overwrites it.
constexpr u64 kSeen = 1ull << 63;

inline u64 link_to(u64 serial, u32 index) { return serial * kP2pSlots + index; }

class P2pTimer {
 public:
  explicit P2pTimer(Block& block) : block_(block) {}
  void tick();

 private:
  bool check(P2pSlot& slot, u64& since_ns);
  void force(P2pSlot& slot, const P2pTable* tables);

  Block& block_;
  std::vector<u64> since_ns_;  // by slot
  u64 halted_ns_ = 0;
};

}  // namespace clique
