#include "core/gate_timer.h"

#include "core/call_log.h"
#include "core/waiting.h"

namespace clique {

void GateTimer::tick() {
  store_release(block_.me.awake_ms, awake_ns() / 1'000'000 | 1);
  block_.check_lives();
  p2p_.tick();
  if (block_.halted()) return force_gates();
  check_log();
  check_gates();
}

// Rank 0 opens the gates itself when it has finished. If it has died or been stopped, its running
// blocks soon end, and those that start find the clique failed.
void GateTimer::force_gates() {
  constexpr u64 kLongestBlockNs = 250'000'000, kLongestMoveNs = 10'000'000'000;
  const u64 now = now_ns();
  if (!halted_ns_) halted_ns_ = worker_seen_ns_ = now;
  if (const u32 clock = load_acquire(block_.ranks[0].awake_ms); clock != worker_clock_) worker_clock_ = clock, worker_seen_ns_ = now;
  block_.force_gates(now - worker_seen_ns_ > kLongestBlockNs || now - halted_ns_ > kLongestMoveNs);
}

// Compares this rank's GPU calls with the peers', as far as they have made them. The wait for the
// first that they have not is timed from when the stream gets there.
void GateTimer::check_log() {
  const u64 logged = load_acquire(block_.me.logged);
  if (logged - compared_ > kLoggedCalls) compared_ = logged - kLoggedCalls, late_since_ns_ = 0;
  for (; compared_ < logged && !block_.halted(); ++compared_, late_since_ns_ = 0) {
    const std::optional<Signature> call = logged_call(block_.me, compared_);
    const u64 late = call ? late_for(block_, *call) : 0;
    if (!late) continue;
    const u32 tag = tag_of(*call);
    if (load_acquire(block_.me.arrive.passed) != tag && u32(load_acquire(block_.me.stuck)) != tag) return;
    if (!late_since_ns_) late_since_ns_ = awake_ns();
    if (!load_acquire(block_.me.waiting_since_ns)) say_awaited(block_.me, late);
    Report report = blame(Failure::TIMEOUT, culprits_behind(block_, late), *call);
    report.waited_ns = awake_ns() - late_since_ns_;
    if (report.waited_ns >= load_acquire(block_.me.timeout_ns)) block_.fail(report);
    return;
  }
}

// A graph's replay runs no host code, so the only signs of a stream that waits are in the
// control block: its rank has arrived, and the count of rounds stands still.
void GateTimer::check_gates() {
  const u64 round = load_acquire(block_.header.rounds), now = awake_ns();
  const u32 tag = load_acquire(block_.me.arrive.passed);
  if (!tag || round != round_ || !since_ns_) {
    round_ = round;
    since_ns_ = tag ? now : 0;
    return;
  }
  u64 absent = 0, gone = 0;
  for (u32 rank = 0; rank < block_.size; ++rank) {
    if (load_acquire(block_.ranks[rank].arrive.passed)) continue;
    absent |= bit(rank);
    if (load_acquire(block_.ranks[rank].state) >= State::LEFT) gone |= bit(rank);
  }
  // With everybody there, it is rank 0 that has not queued the work.
  if (!late_since_ns_) give_up_after(now - since_ns_, tag, absent ? absent : bit(0), gone);
}

// A rank that has gone gets one tick, in which what it did last comes into view.
void GateTimer::give_up_after(u64 waited_ns, u32 tag, u64 absent, u64 gone) {
  if (waited_ns < (gone ? kTickMs * 1'000'000ull : load_acquire(block_.me.timeout_ns))) return;
  Signature call{};
  call.call = tag;
  call.device = Device::CUDA;
  Report report = gone ? blame(Failure::LOST, gone, call) : blame(Failure::TIMEOUT, absent, call);
  report.waited_ns = waited_ns;
  block_.fail(report);
}

}  // namespace clique
