#include "shm/member.h"

#include "core/torn.h"

namespace clique {

Loop find_loop(u8 dtype, u8 op) {
  static const auto find = instruction_sets().front().find;
  return find(dtype, op);
}

Borrowed::Borrowed(nb::handle owner, size_t bytes) {
  if (PyObject_GetBuffer(owner.ptr(), &view_, PyBUF_WRITABLE)) throw nb::python_error();
  if (static_cast<size_t>(view_.len) >= bytes) return;
  PyBuffer_Release(&view_);
  throw nb::value_error("the shared memory is shorter than its layout");
}

Member::Member(nb::handle control, u32 rank, u32 size, u64 first_count)
    : control_(control, sizeof(Header) + size * sizeof(RankBlock)),
      block(control_.data(), rank, size),
      sequencer(block, first_count),
      steps_(block, first_count) {}

void Member::configure(nb::handle arena, size_t one_shot_bytes, size_t slice_bytes,
                       size_t ring_bytes, u32 spins) {
  const size_t pairs = block.size * block.size, boxes = 2 * pairs * slice_bytes;
  arena_ = std::make_unique<Borrowed>(arena, boxes + pairs * (P2pRing::kRingHeaderBytes + ring_bytes));
  steps_.use_arena(arena_->data(), slice_bytes * block.size);
  p2p = std::make_unique<P2pRing>(block, arena_->data() + boxes, ring_bytes);
  block.spins = spins;
  tuning_ = {one_shot_bytes, slice_bytes};
}

void Member::begin(const Signature& call) {
  sequencer.await(call.call);
  call_ = call;
}

void Member::step(std::span<const u8> message, Waiter& waiter) {
  std::ranges::copy(message, steps_.outbox(message.size()));
  steps_.step(call_, waiter);
}

nb::bytes Member::exchange(nb::bytes message) {
  const size_t bytes = message.size();
  if (bytes > kInlineBytes) throw nb::value_error("the message does not fit a slot");
  {
    LazyGilRelease gil;
    step({static_cast<const u8*>(message.data()), bytes}, gil);
  }
  std::string all;
  for (u32 rank = 0; rank < block.size; ++rank)
    all.append(reinterpret_cast<const char*>(steps_.inbox(rank, bytes)), bytes);
  return nb::bytes(all.data(), all.size());
}

// The daemon may write between two ranks' reads, so they go by what any has read.
bool Member::any_sees_newcomers() {
  u8 seen = load_acquire(block.header.newcomers) != 0;
  LazyGilRelease gil;
  step({&seen, 1}, gil);
  for (u32 rank = 0; rank < block.size; ++rank) seen |= *steps_.inbox(rank, 1);
  return seen;
}

void Member::run(const Arrays& arrays) {
  const size_t most = std::max(arrays.sends.start(block.size), arrays.receives.start(block.size));
  const Loop loop = call_.op ? find_loop(call_.dtype, call_.op) : nullptr;
  if (call_.op && !loop) throw nb::value_error("the type does not take this op");
  host_bytes += most;
  LazyGilRelease gil;
  if (most > kLongWorkBytes) gil.before_blocking();
  const Job job{steps_, call_, gil, tuning_, loop, arrays.source, arrays.target};
  try {
    run_job(job, arrays);
  } catch (const Halted&) {
    gil.acquire();
    clean_up(job, arrays);
    throw;
  } catch (...) {
    gil.acquire();
    if (job.wrote || job.lent) abort("interrupted in the middle of a call");  // so that peers stop
    clean_up(job, arrays);
    throw;
  }
}

void Member::clean_up(const Job& job, const Arrays& arrays) {
  if (!job.wrote && !(job.lent && steps_.all_posted())) return;
  if (job.lent) take_back(arrays.target, arrays.sends.start(block.size));
  if (!arrays.scratch) mark_if_torn(arrays);
}

// A call that joins or scatters leaves the rank's own part as it was.
void Member::mark_if_torn(const Arrays& arrays) {
  using namespace Collective;
  const u8 kind = call_.collective;
  const u64 target = reinterpret_cast<u64>(arrays.target), bytes = arrays.sends.start(block.size);
  const u64 input = kind == BROADCAST ? target : reinterpret_cast<u64>(arrays.source);
  if (kind == ALL_GATHER || kind == GATHER || kind == SCATTER || target - input >= bytes) return;
  tore = true;
  const Torn torn = TornArrays::add(input, input + bytes);
  without_gil([&] { torn.fill(); });
}

void Member::run_job(const Job& job, const Arrays& arrays) {
  const Partition &sends = arrays.sends, &receives = arrays.receives;
  const size_t whole = sends.start(block.size);
  if (call_.codec) return all_reduce_encoded(job, call_.count, tally);
  switch (call_.collective) {
    case Collective::ALL_REDUCE:
    case Collective::ALL_REDUCE_NORM:
    case Collective::REDUCE:
      // Regions come and go in collective calls, so all ranks agree on whether there are any.
      if (whole > kInlineBytes && !regions.empty() && reduce_symmetric(job, regions, whole))
        return void(++symmetric_calls);
      return call_.collective == Collective::REDUCE ? reduce(job, whole) : all_reduce(job, whole);
    case Collective::BROADCAST: return broadcast(job, whole);
    case Collective::ALL_GATHER:
    case Collective::GATHER: return all_gather(job, receives);
    case Collective::REDUCE_SCATTER: return reduce_scatter(job, sends);
    case Collective::SCATTER: return scatter(job, sends);
    case Collective::ALL_TO_ALL: return all_to_all(job, sends, receives);
    default: return job.step();
  }
}

void Member::transfer(const Message& message) {
  ++messages, ++submitted.count;
  host_bytes += message.bytes;
  LazyGilRelease gil;
  if (message.bytes > kLongWorkBytes) gil.before_blocking();
  p2p->transfer(message, gil);
}

void Member::fail(u32 kind, u64 culprits, const Signature& call, const std::string& text) {
  Report report = blame(kind, culprits, call);
  report.waited_ns = load_acquire(block.me.timeout_ns);
  text.copy(report.text, sizeof report.text - 1);
  block.fail(report);
}

void Member::disown() {
  disowned = true;
  static_cast<void>(watched.release());  // the watchdog's thread does not exist in this process
}

}  // namespace clique
