// Queues sends and receives between GPUs, and waits for no peer.
//
// A message takes a slot in memory that all ranks map. The later of the two hosts finds the other's
// slot among the unmatched ones, and links them. Each queues a kernel, and the later kernel copies
// (`cuda/transfer.cu`). So a stream is held only where the program asks for that: at the slot's gate,
// after a blocking call or in `wait()`. Python's `GpuP2p` owns this, and is called for what is rare.
#pragma once

#include "core/p2p_timer.h"
#include "gpu/gpu_queue.h"

namespace clique {

struct P2pOp {
  Signature signature;
  u32 index = 0;
  u64 serial = 0, region = 0;
  Held held{};          // what the kernels use
  nb::object array{};   // and the program's array
  nb::object lease{};   // on staging
  std::unique_ptr<StridedCopy> unpack{};
  std::shared_ptr<const bool> is_checked{};  // see `P2pRing::post_signature`
  u32* graph_is_gone = nullptr;              // only if it is captured
  bool is_waited = false, is_timed = false;  // `awaited` is written, or will be
  bool is_reason_to_wait = false, is_retired = false, is_delivered = false;

  bool sends() const { return signature.collective == Collective::SEND; }
};

// How a rank's messages get to one peer: see `_gpu/routes.py`.
struct Route {
  bool is_settled = false, is_direct = false, is_across = true;
  u32 blocks = 1;
};

struct P2pSetup {
  DeviceComm comm;
  u64 tables, tables_on_device, answers, scratch;
  u64 stream;             // for what the program never waits for
  u64 transfer, strided;  // kernels
};

// Which of the messages that the program has not waited for a sweep finishes, and starts the timeouts of.
enum class Finishing { kNone, kMatched, kAll };

// Every method is called with the GIL, which guards the members, and with the device selected.
class P2pQueue {
 public:
  using Op = std::shared_ptr<P2pOp>;

  P2pQueue(nb::handle queue, const P2pSetup& setup);

  // Raises if the message must be refused.
  void check_room() const;
  Op post(nb::handle owner, const CallDesc& call, u64 stream, bool blocking);
  // Holds the stream until the message is through.
  void finish(const Op& op, u64 stream);
  bool has_failed(const P2pOp& op) const;

  // Lets go of the messages that are through.
  void sweep(Finishing finishing = Finishing::kNone);
  // Whether such sweeps have yet to finish an eager message up to this one.
  bool is_finishing(Finishing finishing, u64 last_serial) const;
  // Whether any stream may be waiting at a gate.
  bool holds_a_stream() const;
  // The first message that the peer has yet to match, or to check.
  const P2pOp* unmatched() const;
  // Call often while waiting for it. Past the timeout, or if the peer can no longer, it fails the clique.
  void check_unmatched(u64 waited_ns);
  // Withdraws the unmatched messages that nothing waits for. Returns whether any was a send.
  bool drop_unmatched();
  bool may_be_linked_later(u64 region) const;

  P2pTable& table(u32 rank) const { return reinterpret_cast<P2pTable*>(setup_.tables)[rank]; }
  const DeviceApi& api() const { return queue_.api; }

  std::vector<Op> live, starting;  // oldest first; and those that `post` has yet to link
  u64 serial = 0, graphs = 0;  // of the last message; and how many are in graphs
  bool lost_any = false, lost_one = false;  // the second, of those that were sends or were waited for

 private:
  P2pSlot& slot(const P2pOp& op) const { return table(block_.rank).slots[op.index]; }
  u64 on_device(const void* word) const { return reinterpret_cast<u64>(word) - setup_.tables + setup_.tables_on_device; }
  const P2pSlot* partner(const P2pOp& op) const;
  const Route& route_to(nb::handle owner, const Signature& call, bool blocking);
  BufferDesc declare(nb::handle owner, P2pOp& op, const Array& array, const Route& route, u64 stream);
  u32 take_slot(const Signature& call);
  bool link_or_append(const P2pOp& op);
  bool withdraw(const P2pOp& op);
  template <class Body>
  auto with_queues(const P2pOp& op, Body body);
  template <class Done>
  void await_peer(const Signature& call, Done done);
  template <class Done>
  void poll_until(const Signature& call, Done done);
  void check_peer(const Signature& call, u64 waited_ns, bool gone = false);
  bool waits_on_host() const { return has_threads_ || GpuQueue::reasons_to_wait; }
  bool peer_has_launched(const P2pOp& op) const;
  void queue_gate(P2pOp& op, u64 stream);
  bool is_finished_by(Finishing finishing, const P2pOp& op) const {
    return finishing == Finishing::kAll || (finishing == Finishing::kMatched && partner(op));
  }
  bool is_through(P2pOp& op, bool finishes);

  const nb::object queue_owner_;
  GpuQueue& queue_;
  Block& block_;
  const P2pSetup setup_;
  std::vector<Route> routes_;
  std::vector<u32> free_;
  u64 unswept_ = 0, unswept_bytes_ = 0;
  unsigned long last_thread_ = 0;
  bool has_threads_ = false;
};

}  // namespace clique
