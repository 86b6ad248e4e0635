// One rank's view of the control block: who is still there, and how the clique failed.
#pragma once

#include <bit>
#include <mutex>

#include "core/atomics.h"

namespace clique {

inline u64 bit(u32 rank) { return 1ull << rank; }

template <class Visit>
void for_each_rank(u64 ranks, Visit visit) {
  for (; ranks; ranks &= ranks - 1) visit(u32(std::countr_zero(ranks)));
}

class Block {
 public:
  Block(void* memory, u32 rank, u32 size)
      : header(*static_cast<Header*>(memory)),
        ranks(reinterpret_cast<RankBlock*>(&header + 1)),
        me(ranks[rank]),
        rank(rank),
        size(size),
        peers(~0ull >> (64 - size) & ~bit(rank)) {}

  bool halted() const { return load_acquire(header.halt); }

  // Whether this rank can make no more calls: the clique has failed, or the rank has closed.
  bool over() const { return halted() || load_acquire(me.state) != State::ACTIVE; }

  // Fails the clique, unless it has failed already. Any thread may call it.
  void fail(Report report);

  // The report that every rank goes by; null while the clique is sound.
  const Report* failure_report();

  // Records that these ranks' processes have ended, which fails the clique unless they had left.
  void mark_dead(u64 mask);

  // Marks as dead the ranks whose life word the kernel has marked. It does that before it frees a
  // process's memory and GPU context, so long before the pidfd turns readable.
  void check_lives();

  // Lets every stream that waits at a gate, now or later, through; but `P2pTimer` does so for messages.
  // Unless `impatient`, streams stay held for as long as rank 0 may be writing their arrays.
  void force_gates(bool impatient = false);

  // Call after a store that a sleeping rank may be waiting for.
  void wake_sleepers() { wake(header.sleeping); }

  Header& header;
  RankBlock* const ranks;
  RankBlock& me;
  const u32 rank, size;
  const u64 peers;
  u32 spins = 0;  // how often a wait looks before it first yields
  u64 exiting_since_ns = 0;
  P2pTable* p2p_tables = nullptr;  // all ranks', once this one has had a message on the GPU

 private:
  const Report& report(u32 index) const;

  std::mutex reporting_;
};

inline Report blame(u32 kind, u64 ranks, const Signature& call = {}) {
  Report report{};
  report.kind = kind;
  report.ranks = ranks;
  report.mine = call;
  return report;
}

}  // namespace clique
