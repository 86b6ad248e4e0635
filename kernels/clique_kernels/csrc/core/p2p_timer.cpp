#include "core/p2p_timer.h"

#include "core/waiting.h"

namespace clique {
namespace {

bool is_running(u64 state) { return state % 4 == P2pPhase::DECIDING || state % 4 == P2pPhase::COPYING; }

}  // namespace

void P2pTimer::tick() {
  P2pTable* const tables = load_acquire(block_.p2p_tables);
  if (!tables) return;
  P2pTable& own = tables[block_.rank];
  since_ns_.resize(std::min<u64>(load_acquire(own.used), kP2pSlots));
  u32 shown = 0;
  for (u32 index = 0; index < since_ns_.size(); ++index) {
    P2pSlot& slot = own.slots[index];
    if (block_.halted()) force(slot, tables);
    else if (check(slot, since_ns_[index])) shown = u32(since_ns_[index] >> 20) * kMaxRanks | slot.signature.root | 1u << 31;
  }
  store_release(block_.me.p2p_wait, shown);
}

// Returns whether a stream is waiting for the peer.
bool P2pTimer::check(P2pSlot& slot, u64& since_ns) {
  const u64 awaited = load_acquire(slot.awaited), state = load_acquire(slot.state);
  if ((awaited & ~kSeen) != state / 4 || state % 4 != P2pPhase::WAITING) return false;
  if (!(awaited & kSeen)) return replace(slot.awaited, awaited, awaited | kSeen), since_ns = awake_ns(), false;
  const Signature call = slot.signature;
  const u32 peer = call.root % block_.size;
  // A rank that is closing has yet to run its matched messages, but will match no more.
  const u32 presence = load_acquire(block_.ranks[peer].state);
  const bool deserted = presence > (load_acquire(slot.link) ? State::CLOSING : State::ACTIVE);
  if (!load_acquire(block_.me.waiting_since_ns)) say_awaited(block_.me, bit(peer));
  Report report = deserted ? blame(Failure::LOST, bit(peer), call) : blame(Failure::TIMEOUT, culprits_behind(block_, bit(peer)), call);
  report.waited_ns = awake_ns() - since_ns;
  const bool is_over = deserted || report.waited_ns >= load_acquire(block_.me.timeout_ns);
  if (is_over && load_acquire(slot.state) == state && load_acquire(slot.awaited) == awaited) block_.fail(report);
  return true;
}

// A kernel that starts from now on finds the clique failed. One that is running may be writing this
// rank's array, and opens the gate when it has finished, unless its process has died.
void P2pTimer::force(P2pSlot& slot, const P2pTable* tables) {
  constexpr u64 kLongestBlockNs = 250'000'000, kLongestCopyNs = 10'000'000'000;
  if (!halted_ns_) halted_ns_ = now_ns();
  fence();
  const u64 done = load_acquire(slot.done), state = load_acquire(slot.state), link = load_acquire(slot.link);
  if (done >= state / 4) return;
  const u32 peer = slot.signature.root % block_.size;
  const u64 theirs = link ? load_acquire(tables[peer].slots[link % kP2pSlots].state) : 0;
  const bool running = is_running(state) || (theirs / 4 == link / kP2pSlots && is_running(theirs));
  const u64 limit_ns = load_acquire(block_.ranks[peer].state) >= State::LEFT ? kLongestBlockNs : kLongestCopyNs;
  if (!running || now_ns() - halted_ns_ > limit_ns) replace(slot.done, done, kForced);
}

}  // namespace clique
