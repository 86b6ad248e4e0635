#include "gpu/p2p_queue.h"

#include <nanobind/stl/tuple.h>

#include <cstring>

#include "calls/arguments.h"

namespace clique {
namespace {

constexpr u64 kSweepMessages = 16, kSweepBytes = 1 << 20;

bool are_a_pair(Signature one, const Signature& other) {
  one.collective = other.collective, one.root = other.root;
  return !std::memcmp(&one, &other, sizeof one);
}

// Takes the first slot that is `wanted` off one of the queues. Returns 1 + its index, or 0.
template <class Wanted>
u32 take_first(P2pQueues& queues, bool of_sends, P2pSlot* slots, Wanted wanted) {
  u32 before = 0, *pointer = &queues.first[of_sends];
  while (*pointer && !wanted(slots[*pointer - 1])) before = *pointer, pointer = &slots[before - 1].next;
  const u32 found = *pointer;
  if (found && !(*pointer = slots[found - 1].next)) queues.last[of_sends] = before;
  return found;
}

}  // namespace

P2pQueue::P2pQueue(nb::handle queue, const P2pSetup& setup)
    : queue_owner_(nb::borrow(queue)), queue_(nb::cast<GpuQueue&>(queue)), block_(queue_.member.block), setup_(setup),
      routes_(block_.size) {
  store_release(block_.p2p_tables, &table(0));
}

void P2pQueue::check_room() const {
  if (graphs == kP2pSlots) refuse(PyExc_ValueError, "this rank's graphs hold {} sends and receives, which is the limit", kP2pSlots);
}

P2pQueue::Op P2pQueue::post(nb::handle owner, const CallDesc& call, u64 stream, bool blocking) {
  const Array& array = *call.any_array();
  const u32 peer = call.root;
  const Op op = std::make_shared<P2pOp>(call.signature);
  const bool captured = api().is_capturing(stream);
  op->signature.captured = captured;
  if (const unsigned long thread = PyThread_get_thread_ident(); thread != std::exchange(last_thread_, thread))
    has_threads_ |= nb::cast<bool>(owner.attr("is_on_a_thread")());
  starting.push_back(op);  // another thread may close the rank meanwhile, and must wait
  const auto forget = [this](P2pOp* started) { std::erase_if(starting, [&](const Op& each) { return each.get() == started; }); };
  const std::unique_ptr<P2pOp, decltype(forget)> is_starting(op.get(), forget);
  op->is_checked = queue_.member.p2p->post_signature(op->signature);
  const Route route = route_to(owner, op->signature, blocking);
  op->index = take_slot(op->signature);
  if (!captured && array.producer.value_or(stream) != stream) owner.attr("follow")(stream, *array.producer);
  if (queue_.holds_arrays || !(blocking || captured)) op->array = nb::borrow(array.keeper());
  const BufferDesc buffer = declare(owner, *op, array, route, stream);
  // The driver may set it after everything else has gone, so it is freed only once it is set.
  if (captured) owner.attr("flag_when_destroyed")(stream, reinterpret_cast<u64>(op->graph_is_gone = new u32(0)));

  P2pSlot& own = slot(*op);
  own.signature = op->signature, own.next = 0;
  own.locator = route.is_across ? queue_.directory.locator(buffer, peer) : kIsAddress | buffer.address;
  own.by_descriptor = op->is_reason_to_wait;
  store_release(own.link, 0);
  store_release(own.state, 4 * (op->serial = ++serial));
  const bool is_second = link_or_append(*op);
  live.push_back(op), graphs += captured, GpuQueue::reasons_to_wait += op->is_reason_to_wait;
  queue_.bytes += array.bytes(), unswept_bytes_ += array.bytes();

  TransferArguments<DeviceComm> arguments{
      setup_.comm, reinterpret_cast<const u64*>(setup_.answers), reinterpret_cast<P2pSlot*>(on_device(&own)),
      reinterpret_cast<P2pSlot*>(on_device(table(peer).slots)), reinterpret_cast<TransferScratch*>(setup_.scratch) + op->index,
      reinterpret_cast<u8*>(buffer.address), array.bytes(), op->serial, peer, op->sends(), captured};
  const u32 blocks = std::clamp<u64>(divide_up(array.bytes(), TRANSFER_TILE_BYTES), 1, route.blocks);
  try {
    // Neither kernel touches the other's array until the second is launched.
    if (const P2pSlot* theirs = is_second ? partner(*op) : nullptr; theirs && (own.by_descriptor || theirs->by_descriptor))
      await_peer(op->signature, [&] {
        return (!own.by_descriptor || queue_.directory.is_mapped(peer, block_.rank, own.locator)) &&
               (!theirs->by_descriptor || queue_.directory.is_mapped(block_.rank, peer, theirs->locator));
      });
    without_gil([&] { api().launch(setup_.transfer, blocks, THREADS, &arguments, stream); });
  } catch (...) {
    store_release(own.ended, op->serial);
    throw;
  }
  store_release(own.launched, 2 * op->serial + waits_on_host());
  wake(block_.ranks[peer].listening);
  forget(op.get());
  if (blocking) finish(op, stream);
  if (++unswept_ >= std::max<u64>(kSweepMessages, live.size() / 4) || unswept_bytes_ >= kSweepBytes) sweep();
  return op;
}

// For a condition that needs the GIL.
template <class Done>
void P2pQueue::poll_until(const Signature& call, Done done) {
  for (const u64 start = awake_ns(); !done();) {
    without_gil([&] { usleep(std::min<u64>(50 + (awake_ns() - start) / 64'000, 500)), check_peer(call, awake_ns() - start); });
    if (PyErr_CheckSignals()) throw nb::python_error();
  }
}

template <class Done>
void P2pQueue::await_peer(const Signature& call, Done done) {
  LazyGilRelease gil;
  Asleep asleep(block_.me);
  wait_until(block_, block_.me.listening, gil, done, [&](u64 waited_ns) {
    asleep.note(waited_ns, call.root + 1);
    if (const bool gone = load_acquire(block_.ranks[call.root].state) >= State::LEFT; !done()) check_peer(call, waited_ns, gone);
  });
}

void P2pQueue::check_peer(const Signature& call, u64 waited_ns, bool gone) {
  if (gone) block_.fail(blame(Failure::LOST, bit(call.root), call));
  queue_.member.p2p->poll();
  queue_.member.p2p->check_wait(call, waited_ns);
}

const Route& P2pQueue::route_to(nb::handle owner, const Signature& call, bool blocking) {
  Route& route = routes_[call.root];
  if (!route.is_settled) poll_until(call, [&] {
    const bool gone = load_acquire(block_.ranks[call.root].state) != State::ACTIVE;
    const nb::object found = owner.attr("route_to")(call.root, blocking && !gone);
    if (found.is_none()) return false;
    std::tie(route.is_settled, route.is_direct, route.is_across, route.blocks) = nb::cast<std::tuple<bool, bool, bool, u32>>(found);
    return true;
  });
  return route;
}

// An array that the peer cannot reach goes through staging, which the peer need not know.
BufferDesc P2pQueue::declare(nb::handle owner, P2pOp& op, const Array& array, const Route& route, u64 stream) {
  const u64 bytes = array.bytes(), importer = route.is_across ? bit(op.signature.root) : 0;
  const bool captured = op.signature.captured;
  if (!bytes) return {};
  if (array.packed && route.is_direct)
    if (const auto buffer = queue_.directory.declare(queue_.exports, array.address, bytes, {importer, captured, array.object}, op.held)) {
      op.region = buffer->region ? buffer->region->id : 0;
      return *buffer;
    }
  ++queue_.staged_calls;
  op.lease = owner.attr("stage")(bytes, !route.is_direct, captured ? 0 : api().stream_id(stream) + 1);
  const auto [base, length, offset, by_descriptor] = nb::cast<std::tuple<u64, u64, u64, bool>>(op.lease.attr("place"));
  // One export of it serves all peers.
  const u64 importers = importer ? importer | (block_.peers & ~queue_.own_process) : 0;
  const auto whole = queue_.directory.declare(queue_.exports, base, length, {importers, false}, op.held);
  if (!whole) api().raise("this rank's staging cannot be shared with its peers");
  op.is_reason_to_wait = by_descriptor && importer;
  StridedCopy copy(array.address, array.packed ? Axes{{bytes, 1}} : nb::cast<Axes>(glue("axes")(array.view())), 0, bytes,
                   base + offset, !op.sends());
  if (op.sends()) without_gil([&] { api().launch(setup_.strided, copy.blocks(), THREADS, &copy, stream); });
  else op.unpack = std::make_unique<StridedCopy>(copy);
  return {base + offset, whole->locator + offset};
}

u32 P2pQueue::take_slot(const Signature& call) {
  u64& used = table(block_.rank).used;
  if (free_.empty() && used < kP2pSlots) return store_release(used, used + 1), used - 1;
  if (free_.empty()) poll_until(call, [&] { return sweep(Finishing::kMatched), !free_.empty(); });
  const u32 index = free_.back();
  free_.pop_back();
  return index;
}

template <class Body>
auto P2pQueue::with_queues(const P2pOp& op, Body body) {
  const u32 peer = op.signature.root;
  P2pQueues& queues = op.sends() ? table(block_.rank).to[peer] : table(peer).to[block_.rank];
  bool locked = false;
  await_peer(op.signature, [&] { return locked = locked || replace(queues.lock, 0, 1); });
  const auto result = body(queues);
  store_release(queues.lock, 0);
  return result;
}

// Returns whether the peer had made its call already.
bool P2pQueue::link_or_append(const P2pOp& op) {
  const u32 peer = op.signature.root;
  P2pSlot *const own = table(block_.rank).slots, *const theirs = table(peer).slots;
  const u32 found = with_queues(op, [&](P2pQueues& queues) {
    const u32 found = take_first(queues, !op.sends(), theirs, [&](const P2pSlot& each) { return each.signature.call == op.signature.call; });
    if (!found) {
      const u32 last = std::exchange(queues.last[op.sends()], op.index + 1);
      (last ? own[last - 1].next : queues.first[op.sends()]) = op.index + 1;
    } else if (P2pSlot& other = theirs[found - 1]; are_a_pair(op.signature, other.signature)) {
      store_release(own[op.index].link, link_to(load_acquire(other.state) / 4, found - 1));
      store_release(other.link, link_to(op.serial, op.index));
    } else {
      report_mismatch(block_, peer, op.signature, other.signature);
    }
    return found;
  });
  if (block_.halted()) throw Halted{};
  return found;
}

bool P2pQueue::withdraw(const P2pOp& op) {
  return with_queues(op, [&](P2pQueues& queues) {
    return take_first(queues, op.sends(), table(block_.rank).slots, [&](const P2pSlot& each) { return &each == &slot(op); });
  });
}

const P2pSlot* P2pQueue::partner(const P2pOp& op) const {
  const u64 link = load_acquire(slot(op).link);
  return link ? &table(op.signature.root).slots[link % kP2pSlots] : nullptr;
}

bool P2pQueue::peer_has_launched(const P2pOp& op) const {
  const P2pSlot* const theirs = partner(op);
  return theirs && load_acquire(theirs->launched) / 2 >= load_acquire(slot(op).link) / kP2pSlots;
}

void P2pQueue::finish(const Op& shared, u64 stream) {
  P2pOp& op = *shared;
  if (api().is_capturing(stream) != op.signature.captured)
    refuse(PyExc_ValueError, "a send or recv and its wait() must both be captured, or neither");
  if (op.is_retired) return;
  // The gate would hold up a launch of another thread's that shares the stream or its hardware queue.
  // So first the peer's kernel must be sure to run.
  const auto cannot_block = [&] {
    if (load_acquire(slot(op).done) >= op.serial || load_acquire(op.is_retired) || !waits_on_host()) return true;
    if (!peer_has_launched(op)) return false;
    return op.signature.captured || !has_threads_ || load_acquire(partner(op)->launched) % 2 || load_acquire(partner(op)->state) % 4;
  };
  if (waits_on_host()) await_peer(op.signature, cannot_block);
  while (GpuQueue::freeing) without_gil([] { usleep(50); });  // see `_gpu/frees.py`
  if (op.is_retired) return;
  const bool is_first = !op.is_waited;
  queue_gate(op, stream);
  if (is_first && op.lease.is_valid() && !op.signature.captured) op.lease.attr("passed_to") = api().stream_id(stream) + 1;
  if (!queue_.holds_arrays) op.array.reset();
}

void P2pQueue::queue_gate(P2pOp& op, u64 stream) {
  P2pSlot& own = slot(op);
  const auto write = [&](u64& word) { return WordOperation{WordOperation::kWrite64, on_device(&word), op.serial}; };
  const bool unpacks = op.unpack && !op.is_waited;
  u64& gate = op.unpack && op.is_waited ? own.unpacked : own.done;
  const bool is_open = !op.signature.captured && load_acquire(gate) >= op.serial;
  const bool is_timed = !is_open && !std::exchange(op.is_timed, true);
  op.is_waited = true;
  const std::array operations{write(own.awaited), api().count_in(on_device(&gate), op.serial)};
  without_gil([&] {
    if (!is_open) api().queue(std::span(operations).subspan(!is_timed), stream);
    if (!unpacks) return;
    api().launch(setup_.strided, op.unpack->blocks(), THREADS, op.unpack.get(), stream);
    api().queue(std::array{write(own.unpacked)}, stream);
  });
}

bool P2pQueue::has_failed(const P2pOp& op) const {
  if (op.is_retired) return !op.is_delivered;
  if (op.signature.captured) return block_.halted() && load_acquire(slot(op).state) % 4;
  return block_.halted() && !(load_acquire(slot(op).done) == op.serial && load_acquire(*op.is_checked));
}

bool P2pQueue::is_through(P2pOp& op, bool finishes) {
  P2pSlot& own = slot(op);
  const bool halted = block_.halted();
  if (op.is_reason_to_wait && (halted || peer_has_launched(op))) op.is_reason_to_wait = false, --GpuQueue::reasons_to_wait;
  const bool is_checked = halted || load_acquire(*op.is_checked);
  if (op.signature.captured) return load_acquire(*op.graph_is_gone) && (halted || (is_checked && partner(op)));
  const u64 done = load_acquire(own.done);
  if (done < op.serial && finishes && !std::exchange(op.is_timed, true)) store_release(own.awaited, op.serial);
  if (done < op.serial || load_acquire(own.ended) != op.serial || !is_checked) return false;
  if (op.unpack && !op.is_waited && done != kForced) {
    if (!finishes) return false;
    queue_gate(op, setup_.stream);
  }
  // No stream may write the slot once another message has it.
  return (!op.is_timed || (load_acquire(own.awaited) & ~kSeen) == op.serial) &&
         (!op.unpack || !op.is_waited || load_acquire(own.unpacked) == op.serial);
}

void P2pQueue::sweep(Finishing finishing) {
  unswept_ = unswept_bytes_ = 0;
  if (live.empty()) return;
  if (!block_.over() && std::ranges::any_of(live, [](const Op& op) { return !load_acquire(*op->is_checked); })) try {
      without_gil([&] { queue_.member.p2p->poll(); });
    } catch (const Halted&) {
    }
  const bool broken = finishing != Finishing::kNone && queue_.inflight.broken();  // no kernel will run any more
  // Other threads get the GIL on the way, and letting go of an array can run any Python code.
  Held released;
  for (const Op& op : std::vector(live)) {
    if (op->is_retired || !(is_through(*op, block_.halted() || is_finished_by(finishing, *op)) || broken) || op->is_retired) continue;
    op->is_delivered = !has_failed(*op);
    lost_any |= !op->is_delivered, lost_one |= !op->is_delivered && (op->sends() || op->is_waited);
    store_release(op->is_retired, true);
    GpuQueue::reasons_to_wait -= std::exchange(op->is_reason_to_wait, false);
    graphs -= op->signature.captured;
    if (op->graph_is_gone && *op->graph_is_gone) delete op->graph_is_gone;
    free_.push_back(op->index);
    std::ranges::move(op->held, std::back_inserter(released));
    released.push_back(std::move(op->array)), released.push_back(std::move(op->lease));
  }
  std::erase_if(live, [](const Op& op) { return op->is_retired; });
}

bool P2pQueue::is_finishing(Finishing finishing, u64 last_serial) const {
  return std::ranges::any_of(live, [&](const Op& op) {
    return op->serial <= last_serial && !op->signature.captured && (op->is_waited || is_finished_by(finishing, *op));
  });
}

bool P2pQueue::holds_a_stream() const {
  return std::ranges::any_of(live, [&](const Op& op) {
    return op->signature.captured ? load_acquire(slot(*op).state) % 4 : op->is_waited && load_acquire(slot(*op).done) < op->serial;
  });
}

void P2pQueue::check_unmatched(u64 waited_ns) {
  const P2pOp* const op = unmatched();
  if (!op) return;
  const Signature call = op->signature;
  const bool gone = load_acquire(block_.ranks[call.root].state) != State::ACTIVE && op->serial && !partner(*op);
  without_gil([&] { check_peer(call, waited_ns, gone); });
}

const P2pOp* P2pQueue::unmatched() const {
  if (!starting.empty() && !block_.halted()) return starting.front().get();
  const auto found = std::ranges::find_if(live, [&](const Op& op) { return !partner(*op) || !load_acquire(*op->is_checked); });
  return found == live.end() || block_.halted() ? nullptr : found->get();
}

bool P2pQueue::drop_unmatched() {
  bool sends = false;
  for (const Op& op : std::vector(live)) {
    if ((op->is_waited && !op->signature.captured) || partner(*op) || !withdraw(*op)) continue;
    sends |= op->sends();
    store_release(slot(*op).done, kForced);
    op->is_retired = true, graphs -= op->signature.captured;
    GpuQueue::reasons_to_wait -= std::exchange(op->is_reason_to_wait, false);
  }
  std::erase_if(live, [](const Op& op) { return op->is_retired; });
  return sends;
}

bool P2pQueue::may_be_linked_later(u64 region) const {
  return std::ranges::any_of(live, [&](const Op& op) { return op->region == region && (op->signature.captured || !partner(*op)); });
}

}  // namespace clique
