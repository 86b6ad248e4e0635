#include "shm/p2p_ring.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <utility>

#include "simd/copies.h"

namespace clique {
namespace {

// Everything in a ring starts on a cache line, so an envelope never wraps.
constexpr size_t kLine = 64;

struct Envelope {
  Signature call;
  u64 bytes;
};

size_t padded(size_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

auto with_tag(auto& requests, u64 tag) {
  return std::ranges::find(requests, tag, [](const auto& each) { return each->message.call.call; });
}

}  // namespace

struct P2pRing::Ring {
  u64 &written, &read;
  u64& wanted;  // the reader has a receive posted
  u8* data;
};

P2pRing::Ring P2pRing::ring(u32 writer, u32 reader) const {
  u8* const start = rings_ + (writer * block_.size + reader) * (kRingHeaderBytes + ring_bytes_);
  u64* const words = reinterpret_cast<u64*>(start);
  u64* const readers = words + kRingHeaderBytes / 16;
  return {words[0], readers[0], readers[1], start + kRingHeaderBytes};
}

void P2pRing::transfer(const Message& message, Waiter& waiter) {
  const auto request = std::make_shared<Request>(Request{message});
  const u32 peer = message.call.root;
  try {
    start(request);
    // The wait, and with it the timeout, starts again whenever data moves.
    for (bool finished = false; !finished;) {
      Asleep asleep(block_.me);
      const auto done = [&] {
        std::lock_guard held(mutex_);
        const size_t before = request->moved;
        if (!request->finished) progress();
        return (finished = request->finished) || request->moved != before;
      };
      wait_until(block_, block_.me.listening, waiter, done, [&](u64 waited_ns) {
        asleep.note(waited_ns, peer + 1);
        check_peers();
        if (std::lock_guard held(mutex_); request->finished) return;
        check_wait(message.call, waited_ns);
      });
    }
  } catch (...) {
    // The caller may free its array now, so no other thread may go on with the request.
    std::lock_guard held(mutex_);
    broken_ = true;
    throw;
  }
}

u64 P2pRing::post(const Message& message) {
  const auto request = std::make_shared<Request>(Request{message, ++posted_});
  start(request);
  wake(block_.me.listening);
  return request->number;
}

std::shared_ptr<const bool> P2pRing::post_signature(const Signature& call) {
  const auto request = std::make_shared<Request>(Request{{call, nullptr, 0}});
  start(request);
  std::lock_guard held(mutex_);
  progress();
  return {request, &request->finished};
}

void P2pRing::poll() {
  for (bool moved = true; moved;) {
    std::lock_guard held(mutex_);
    moved = progress();
  }
  check_peers();
}

std::vector<u64> P2pRing::collect(Waiter& waiter) {
  std::vector<u64> finished;
  const u64 deadline = now_ns() + 5 * kNapNs;  // other threads' messages must not put it off
  for (bool expired = false; finished.empty() && !expired; expired |= now_ns() > deadline) {
    const auto done = [&] {
      std::lock_guard held(mutex_);
      const bool moved = finished_.empty() && progress();
      finished.swap(finished_);
      return moved || expired || !finished.empty();
    };
    wait_until(block_, block_.me.listening, waiter, done, [&](u64) {
      check_peers();
      expired = now_ns() > deadline;
    });
  }
  return finished;
}

u32 P2pRing::take_sender(u64 number) {
  std::lock_guard held(mutex_);
  return senders_.extract(number).mapped();
}

int P2pRing::probe(u64 tag) {
  std::lock_guard held(mutex_);
  do {
    for (u32 rank = 0; rank < block_.size; ++rank)
      if (with_tag(peers_[rank].set_aside, tag) != peers_[rank].set_aside.end()) return rank;
  } while (progress(true));
  return -1;
}

void P2pRing::check_wait(const Signature& call, u64 waited_ns) {
  const u64 awaited = senders_of(call);
  say_awaited(block_.me, awaited);
  if (waited_ns < load_acquire(block_.me.timeout_ns)) return;
  Report report = blame(Failure::TIMEOUT, culprits_behind(block_, awaited), call);
  report.waited_ns = waited_ns;
  // Tags that differ cannot be told from a message that is late, but they are worth a mention.
  std::lock_guard held(mutex_);
  for_each_rank(awaited, [&](u32 rank) {
    if (const auto& unmatched = peers_[rank].set_aside; !unmatched.empty())
      std::snprintf(report.text, sizeof report.text, "no recv has taken its message with tag %llu",
                    unmatched.front()->message.call.call);
  });
  block_.fail(report);
}

bool P2pRing::matched(u32 rank) {
  std::lock_guard held(mutex_);
  if (rank == kAnyRank) return !senders_.empty();
  const Peer& peer = peers_[rank];
  return (peer.arriving && !peer.arriving->buffer) ||
         (!peer.receives.empty() && load_acquire(ring(rank, block_.rank).written) != peer.read) ||
         (!peer.sends.empty() && load_acquire(ring(block_.rank, rank).wanted));
}

void P2pRing::start(const Shared& request) {
  std::lock_guard held(mutex_);
  if (broken_ || block_.over()) throw Halted{};
  Signature& call = request->message.call;
  call.row = unaddressed_;
  request->order = ++started_;
  if (call.root == kAnyRank) {
    // It starts after the last sender, so that none is starved.
    for (u32 turn = 1; turn <= block_.size; ++turn)
      if (take_set_aside(request, (last_sender_ + turn) % block_.size)) return;
    return from_any_.push_back(request);
  }
  const bool sending = call.collective == Collective::SEND;
  if (sending && load_acquire(block_.ranks[call.root].state) != State::ACTIVE && !request->message.refused())
    fail(blame(Failure::LOST, bit(call.root), call));
  Peer& peer = peers_[call.root];
  active_ |= bit(call.root);
  if (sending) return peer.sends.push_back(request);
  if (take_set_aside(request, call.root)) return;
  store_release(ring(call.root, block_.rank).wanted, 1);
  peer.receives.push_back(request);
}

// The mutex is held from here to check_peers.
bool P2pRing::take_set_aside(const Shared& request, u32 rank) {
  Peer& peer = peers_[rank];
  const auto early = with_tag(peer.set_aside, request->message.call.call);
  if (early == peer.set_aside.end()) return false;
  const Shared aside = *early;
  pair(*request, rank, aside->message.call);
  peer.set_aside.erase(early);
  request->moved = aside->moved;
  copy(request->message.data, aside->message.data, aside->moved);
  if (aside->finished) finish(*request);
  else peer.arriving = request, store_release(ring(rank, block_.rank).wanted, 1);
  return true;
}

bool P2pRing::progress(bool reads_all) {
  if (broken_ || block_.over()) throw Halted{};
  bool any = false;
  reads_all |= !from_any_.empty();
  for_each_rank(reads_all ? block_.peers | bit(block_.rank) : active_, [&](u32 rank) {
    const bool wrote = write(rank);
    if (read(rank, reads_all) || wrote) {
      any = true;
      wake(block_.ranks[rank].listening);
    }
    const Peer& peer = peers_[rank];
    const bool idle = peer.sends.empty() && peer.receives.empty() && !peer.arriving;
    active_ = idle ? active_ & ~bit(rank) : active_ | bit(rank);
  });
  return any;
}

// A small part of the ring and of the message at a time, so that writer and reader work side by side.
size_t P2pRing::stretch(const Request& request, size_t at, size_t available) const {
  const size_t whole = request.message.bytes, part = whole > (256 << 10) ? 64 << 10 : 32 << 10;
  return std::min({whole - request.moved, available, ring_bytes_ - at, ring_bytes_ / 8, part});
}

bool P2pRing::write(u32 rank) {
  Peer& peer = peers_[rank];
  if (peer.sends.empty()) return false;
  const Ring out = ring(block_.rank, rank);
  if (peer.written - peer.peer_read > ring_bytes_ / 2) peer.peer_read = load_acquire(out.read);
  size_t room = ring_bytes_ - (peer.written - peer.peer_read);
  if (!room) return false;

  Request& request = *peer.sends.front();
  const Message& message = request.message;
  if (!std::exchange(request.started, true)) {
    const Envelope envelope{message.call, message.bytes};
    std::memcpy(out.data + peer.written % ring_bytes_, &envelope, sizeof envelope);
    peer.written += kLine, room -= kLine;
  }
  const size_t at = peer.written % ring_bytes_;
  const size_t bytes = stretch(request, at, room);
  copy(out.data + at, message.data + request.moved, bytes);
  store_release(out.written, peer.written += padded(bytes));
  if ((request.moved += bytes) == message.bytes) {
    finish(request);
    peer.sends.pop_front();
  }
  return true;
}

bool P2pRing::read(u32 rank, bool unasked) {
  Peer& peer = peers_[rank];
  if (!unasked && !peer.arriving && peer.receives.empty()) return false;
  const Ring in = ring(rank, block_.rank);
  size_t ready = load_acquire(in.written) - peer.read;
  if (!ready) return false;

  if (!peer.arriving) {
    Envelope envelope;
    std::memcpy(&envelope, in.data + peer.read % ring_bytes_, sizeof envelope);
    peer.arriving = match(rank, {envelope.call, nullptr, envelope.bytes});
    peer.read += kLine, ready -= kLine;
  }
  Request& request = *peer.arriving;
  const Message& message = request.message;
  const size_t at = peer.read % ring_bytes_;
  const size_t bytes = stretch(request, at, ready);
  copy_for(2 * message.bytes)(message.data + request.moved, in.data + at, bytes);
  store_release(in.read, peer.read += padded(bytes));
  if ((request.moved += bytes) == message.bytes) {
    finish(request);
    peer.arriving.reset();
    if (peer.receives.empty()) store_release(in.wanted, 0);
  }
  return true;
}

P2pRing::Shared P2pRing::match(u32 rank, const Message& sent) {
  Peer& peer = peers_[rank];
  const auto named = with_tag(peer.receives, sent.call.call), any = with_tag(from_any_, sent.call.call);
  const bool is_named = named != peer.receives.end() && (any == from_any_.end() || (*named)->order < (*any)->order);
  if (is_named || any != from_any_.end()) {
    const Shared request = is_named ? *named : *any;
    pair(*request, rank, sent.call);
    is_named ? peer.receives.erase(named) : from_any_.erase(any);
    if (!is_named) store_release(ring(rank, block_.rank).wanted, 1);
    return request;
  }
  const auto aside = std::make_shared<Request>(Request{sent});
  aside->buffer.reset(aside->message.data = new u8[sent.bytes]);
  return peer.set_aside.emplace_back(aside);
}

void P2pRing::pair(Request& request, u32 sender, const Signature& send) {
  Signature& receive = request.message.call;
  if (receive.root == kAnyRank) receive.root = senders_[request.number] = last_sender_ = sender;
  Signature expected = receive;
  expected.collective = Collective::SEND;
  expected.root = block_.rank;
  if (!std::memcmp(&expected, &send, sizeof send)) return;
  Report report = blame(Failure::MISMATCH, bit(receive.root), receive);
  report.theirs = send;
  fail(report);
}

void P2pRing::finish(Request& request) {
  store_release(request.finished, true);
  if (request.number) finished_.push_back(request.number);
  wake(block_.me.listening);  // it may be another thread's
}

// What a peer sent before it left can still be read, so its state is read before its ring.
void P2pRing::check_peers() {
  block_.check_lives();
  std::lock_guard held(mutex_);
  for (u64 rest = active_; rest; rest &= rest - 1) {
    const u32 rank = std::countr_zero(rest);
    if (load_acquire(block_.ranks[rank].state) == State::ACTIVE) continue;
    while (progress()) continue;
    const Peer& peer = peers_[rank];
    const auto require = [&](const Shared& stuck) {
      if (stuck && !stuck->buffer && !stuck->message.refused())
        fail(blame(Failure::LOST, bit(rank), stuck->message.call));
    };
    std::ranges::for_each(peer.sends, require);
    std::ranges::for_each(peer.receives, require);
    require(peer.arriving);
  }
  if (from_any_.empty() || !block_.peers) return;
  for (u32 rank = 0; rank < block_.size; ++rank)
    if (rank != block_.rank && load_acquire(block_.ranks[rank].state) == State::ACTIVE) return;
  while (progress()) continue;
  if (!from_any_.empty()) fail(blame(Failure::LOST, block_.peers, from_any_.front()->message.call));
}

void P2pRing::fail(const Report& report) {
  block_.fail(report);
  throw Halted{};
}

}  // namespace clique
