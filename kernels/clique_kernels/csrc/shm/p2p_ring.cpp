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

void P2pRing::check_wait(const Signature& call, u64 waited_ns) {
  say_awaited(block_.me, bit(call.root));
  if (waited_ns < load_acquire(block_.me.timeout_ns)) return;
  Report report = blame(Failure::TIMEOUT, culprits_behind(block_, bit(call.root)), call);
  report.waited_ns = waited_ns;
  // Tags that differ cannot be told from a message that is late, but they are worth a mention.
  std::lock_guard held(mutex_);
  if (const auto& unmatched = peers_[call.root].set_aside; !unmatched.empty())
    std::snprintf(report.text, sizeof report.text, "no recv has taken its message with tag %llu",
                  unmatched.front()->message.call.call);
  block_.fail(report);
}

bool P2pRing::matched(u32 rank) {
  std::lock_guard held(mutex_);
  const Peer& peer = peers_[rank];
  return (peer.arriving && !peer.arriving->buffer) ||
         (!peer.receives.empty() && load_acquire(ring(rank, block_.rank).written) != peer.read) ||
         (!peer.sends.empty() && load_acquire(ring(block_.rank, rank).wanted));
}

void P2pRing::start(const Shared& request) {
  std::lock_guard held(mutex_);
  if (broken_ || block_.over()) throw Halted{};
  Signature& call = request->message.call;
  if (!request->message.is_note()) call.row = unaddressed_;
  const bool sending = call.collective == Collective::SEND;
  if (sending && load_acquire(block_.ranks[call.root].state) != State::ACTIVE && !request->message.refused())
    fail(blame(Failure::LOST, bit(call.root), call));
  Peer& peer = peers_[call.root];
  active_ |= bit(call.root);
  if (sending) return peer.sends.push_back(request);

  const auto early = std::ranges::find(peer.set_aside, call.call,
                                       [](const Shared& r) { return r->message.call.call; });
  if (early == peer.set_aside.end() || !(*early)->finished)
    store_release(ring(call.root, block_.rank).wanted, 1);
  if (early == peer.set_aside.end()) return peer.receives.push_back(request);
  const Shared aside = *early;
  check_match(call, aside->message.call);
  peer.set_aside.erase(early);
  request->moved = aside->moved;
  copy(request->message.data, aside->message.data, aside->moved);
  if (aside->finished) finish(*request);
  else peer.arriving = request;
}

// The mutex is held from here to check_peers.
bool P2pRing::progress() {
  if (broken_ || block_.over()) throw Halted{};
  bool any = false;
  for (u64 rest = active_; rest; rest &= rest - 1) {
    const u32 rank = std::countr_zero(rest);
    const bool wrote = write(rank);
    if (read(rank) || wrote) {
      any = true;
      wake(block_.ranks[rank].listening);
    }
    const Peer& peer = peers_[rank];
    if (peer.sends.empty() && peer.receives.empty() && !peer.arriving) active_ &= ~bit(rank);
  }
  return any;
}

// A small part of the ring at a time, so that writer and reader work side by side.
size_t P2pRing::stretch(size_t at, size_t available) const {
  return std::min({available, ring_bytes_ - at, ring_bytes_ / 8});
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
  const size_t bytes = std::min(stretch(at, room), message.bytes - request.moved);
  copy(out.data + at, message.data + request.moved, bytes);
  store_release(out.written, peer.written += padded(bytes));
  if ((request.moved += bytes) == message.bytes) {
    finish(request);
    peer.sends.pop_front();
  }
  return true;
}

bool P2pRing::read(u32 rank) {
  Peer& peer = peers_[rank];
  if (!peer.arriving && peer.receives.empty()) return false;
  const Ring in = ring(rank, block_.rank);
  size_t ready = load_acquire(in.written) - peer.read;
  if (!ready) return false;

  if (!peer.arriving) {
    Envelope envelope;
    std::memcpy(&envelope, in.data + peer.read % ring_bytes_, sizeof envelope);
    peer.arriving = match(peer, {envelope.call, nullptr, envelope.bytes});
    peer.read += kLine, ready -= kLine;
  }
  Request& request = *peer.arriving;
  const Message& message = request.message;
  const size_t at = peer.read % ring_bytes_;
  const size_t bytes = std::min(stretch(at, ready), message.bytes - request.moved);
  copy_for(2 * message.bytes)(message.data + request.moved, in.data + at, bytes);
  store_release(in.read, peer.read += padded(bytes));
  if ((request.moved += bytes) == message.bytes) {
    finish(request);
    peer.arriving.reset();
    if (peer.receives.empty()) store_release(in.wanted, 0);
  }
  return true;
}

P2pRing::Shared P2pRing::match(Peer& peer, const Message& sent) {
  const auto posted = std::ranges::find(peer.receives, sent.call.call,
                                        [](const Shared& r) { return r->message.call.call; });
  if (posted != peer.receives.end()) {
    const Shared request = *posted;
    check_match(request->message.call, sent.call);
    peer.receives.erase(posted);
    return request;
  }
  const auto aside = std::make_shared<Request>(Request{sent});
  aside->buffer.reset(aside->message.data = new u8[sent.bytes]);
  return peer.set_aside.emplace_back(aside);
}

void P2pRing::check_match(const Signature& receive, const Signature& send) {
  Signature expected = receive;
  expected.collective = Collective::SEND;
  expected.root = block_.rank;
  if (!std::memcmp(&expected, &send, sizeof send)) return;
  Report report = blame(Failure::MISMATCH, bit(receive.root), receive);
  report.theirs = send;
  fail(report);
}

void P2pRing::finish(Request& request) {
  request.finished = true;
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
}

void P2pRing::fail(const Report& report) {
  block_.fail(report);
  throw Halted{};
}

}  // namespace clique
