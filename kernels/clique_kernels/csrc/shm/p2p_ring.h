// Sends and receives. Each ordered pair of ranks has a ring, through which messages stream in the
// order they were sent. A ring is read only while a receive from its writer is posted, and a
// message for which none is posted is then set aside, so no order of posting can block another.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "core/waiting.h"

namespace clique {

// The signature's collective is SEND or RECV, its root the peer, and its call the tag.
struct Message {
  Signature call;
  u8* data;
  size_t bytes;

  bool refused() const { return call.dtype == DType::NONE; }
};

class P2pRing {
 public:
  static constexpr size_t kRingHeaderBytes = 256;

  // `rings` has size * size of them, each of kRingHeaderBytes + ring_bytes.
  P2pRing(Block& block, u8* rings, size_t ring_bytes)
      : block_(block), rings_(rings), ring_bytes_(ring_bytes), peers_(block.size) {}

  // Returns when the message is in the ring, or has arrived.
  void transfer(const Message& message, Waiter& waiter);

  // Starts a transfer, and returns the number that `collect` will give for it.
  u64 post(const Message& message);

  // For a message whose data goes between GPUs. Its signature alone takes its place here, so that a
  // peer's host message or refusal in that place is a mismatch. The flag is set once it is through.
  std::shared_ptr<const bool> post_signature(const Signature& call);

  // Moves what can be moved now.
  void poll();

  // Moves data until some posted transfers finish, or for a twentieth of a second.
  std::vector<u64> collect(Waiter& waiter);

  // Once, for a receive from kAnyRank that has finished.
  u32 take_sender(u64 number);

  // A rank whose message with this tag has begun to arrive and has no receive; or -1.
  int probe(u64 tag);

  // Call often while waiting for a transfer. Past the timeout it fails the clique.
  void check_wait(const Signature& call, u64 waited_ns);

  // Whether the peer has matched any of the transfers with it that are under way.
  bool matched(u32 peer);

  // Nobody can tell which of its peers' transfers such a one would have met. So from now on, the
  // rank's transfers match only those of ranks that have refused as many.
  void refuse_unaddressed() { ++unaddressed_; }

 private:
  struct Request {
    Message message;
    u64 number = 0;  // 0 if a thread is blocked on it
    u64 order = 0;   // of posting
    size_t moved = 0;
    bool started = false, finished = false;
    std::unique_ptr<u8[]> buffer = nullptr;  // of a message that was set aside
  };
  using Shared = std::shared_ptr<Request>;
  struct Peer {
    std::deque<Shared> sends;
    std::list<Shared> receives, set_aside;
    Shared arriving;
    u64 written = 0, read = 0, peer_read = 0;
  };
  struct Ring;

  Ring ring(u32 writer, u32 reader) const;
  void start(const Shared& request);
  bool take_set_aside(const Shared& request, u32 rank);
  bool progress(bool reads_all = false);
  size_t stretch(const Request& request, size_t at, size_t available) const;
  bool write(u32 rank);
  bool read(u32 rank, bool unasked);
  Shared match(u32 rank, const Message& sent);
  void pair(Request& receive, u32 sender, const Signature& send);
  u64 senders_of(const Signature& receive) const { return receive.root == kAnyRank ? block_.peers : bit(receive.root); }
  void finish(Request& request);
  void check_peers();
  [[noreturn]] void fail(const Report& report);

  Block& block_;
  u8* const rings_;
  const size_t ring_bytes_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Shared> from_any_;
  std::map<u64, u32> senders_;  // of those that have been matched, by their numbers
  u32 last_sender_ = 0;
  std::vector<u64> finished_;
  std::atomic<u64> posted_ = 0, unaddressed_ = 0;
  u64 started_ = 0;
  u64 active_ = 0;       // the peers with a transfer under way
  bool broken_ = false;  // a transfer was abandoned, so its array and its ring are off limits
};

}  // namespace clique
