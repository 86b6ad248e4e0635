// GPU calls take no step on the host. Each rank logs their signatures in the control block instead,
// so that whoever finds ranks waiting for each other can say why.
#pragma once

#include <optional>

#include "core/block.h"

namespace clique {

// What GPU work knows of its call's number, and of its signature. Neither is 0, an empty flag.
inline u32 seq_of(u64 call) { return static_cast<u32>(call) | 1u << 31; }
u32 tag_of(const Signature& call);

// Only in the call's turn.
void log_call(RankBlock& own, const Signature& call);

// Nothing if the rank has made no GPU call of this number, or has made too many since.
std::optional<Signature> logged_call(const RankBlock& rank, u64 number);

// What a rank that has gone past a call, and took no step in it, has made of it.
Signature passed_call(const RankBlock& rank, u64 number);

// Any rank's call, from a report of GPU work.
std::optional<Signature> find_call(const Block& block, u32 tag);

// Fails the clique.
void report_mismatch(Block& block, u32 peer, const Signature& mine, const Signature& theirs);

// The peers that have yet to make a GPU call of this rank's. If one has made another call in its
// place, or can no longer make it, the clique fails.
u64 late_for(Block& block, const Signature& call);

}  // namespace clique
