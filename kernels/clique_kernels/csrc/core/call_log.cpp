#include "core/call_log.h"

#include <array>
#include <cstring>

namespace clique {
namespace {

// A reader may meet an entry that is being overwritten. Its first word, the number, shows that.
using Words = std::array<u64, sizeof(Signature) / sizeof(u64)>;
constexpr u64 kBeingWritten = ~0ull;

Words& entry_of(const RankBlock& rank, u64 number) {
  return reinterpret_cast<Words&>(const_cast<Signature&>(rank.log[number % kLoggedCalls]));
}

}  // namespace

u32 tag_of(const Signature& call) {
  u64 hash = 0;
  for (const u64 word : std::bit_cast<Words>(call)) hash = (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15ull;
  return hash >> 33 | 1u << 31;
}

void log_call(RankBlock& own, const Signature& call) {
  const Words words = std::bit_cast<Words>(call);
  Words& entry = entry_of(own, call.call);
  store_release(entry[0], kBeingWritten);
  for (size_t index = words.size(); index--;) store_release(entry[index], words[index]);
  store_release(own.logged, call.call + 1);
}

std::optional<Signature> logged_call(const RankBlock& rank, u64 number) {
  const Words& entry = entry_of(rank, number);
  Words words;
  for (size_t index = 0; index < words.size(); ++index) words[index] = load_acquire(entry[index]);
  const auto call = std::bit_cast<Signature>(words);
  if (call.call != number || !call.collective || load_acquire(entry[0]) != number) return {};
  return call;
}

Signature passed_call(const RankBlock& rank, u64 number) {
  Signature refusal{};
  refusal.call = number, refusal.collective = Collective::REFUSED;
  return logged_call(rank, number).value_or(refusal);
}

std::optional<Signature> find_call(const Block& block, u32 tag) {
  for (u32 rank = 0; rank < block.size; ++rank)
    for (u32 index = 0; index < kLoggedCalls; ++index) {
      const auto call = logged_call(block.ranks[rank], load_acquire(block.ranks[rank].log[index].call));
      if (call && tag_of(*call) == tag) return call;
    }
  return {};
}

void report_mismatch(Block& block, u32 peer, const Signature& mine, const Signature& theirs) {
  Report report = blame(Failure::MISMATCH, bit(peer), mine);
  report.theirs = theirs;
  block.fail(report);
}

// Each sign that a peer has gone on is read before its log: it may make the call, and then go on.
// A peer that has made a call on the host in its place finds that out in its step.
u64 late_for(Block& block, const Signature& call) {
  u64 late = 0, gone = 0;
  for_each_rank(block.peers, [&](u32 rank) {
    const RankBlock& peer = block.ranks[rank];
    const bool active = load_acquire(peer.state) == State::ACTIVE;
    const bool passed = std::max(load_acquire(peer.refused), load_acquire(peer.logged)) > call.call;
    if (!passed) return void((active ? late : gone) |= bit(rank));
    const Signature theirs = passed_call(peer, call.call);
    const bool overwritten = load_acquire(entry_of(peer, call.call)[0]) > call.call;
    if (!overwritten && std::memcmp(&call, &theirs, sizeof call)) report_mismatch(block, rank, call, theirs);
  });
  if (gone) block.fail(blame(Failure::LOST, gone, call));
  return late;
}

}  // namespace clique
