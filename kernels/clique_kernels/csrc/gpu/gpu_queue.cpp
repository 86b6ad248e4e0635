#include "gpu/gpu_queue.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

namespace clique {
namespace {

// A look at the GPU's progress is not free, so the arrays of small calls are let go in batches.
constexpr u64 kSweepCalls = 16, kSweepBytes = 1 << 20;

template <class T>
std::span<const u8> bytes_of(const T& value) {
  return {reinterpret_cast<const u8*>(&value), sizeof value};
}

}  // namespace

GpuQueue::GpuQueue(nb::handle member, nb::handle flights, nb::handle directory, nb::object handles)
    : owners(nb::make_tuple(member, flights, directory)), handles(handles), member(nb::cast<Member&>(member)),
      flights(nb::cast<InflightOps&>(flights)), directory(nb::cast<Directory&>(directory)) {}

GpuCall::GpuCall(GpuQueue& queue, nb::handle engine, const CallDesc& call, u64 stream)
    : captured(queue.api.is_capturing(stream)), queue_(queue), engine_(engine), call_(call), stream_(stream),
      rank_(queue.member.block.rank), size_(queue.member.block.size), own_{call.source, call.target} {
  for (u32 side : {0, 1})
    if (own_[side] && !own_[side]->packed) axes_[side] = nb::cast<Axes>(glue("axes")(own_[side]->view()));
}

void GpuCall::run(const Signature& signature) {
  if (queue_.member.block.over()) throw Halted{};
  // Kernels load before any peer can be waiting.
  const std::pair<u8, u8> kind(signature.op ? signature.dtype : 0, signature.op);
  if (!queue_.kernels.contains(kind)) {
    const nb::object loaded = engine_.attr("load")(kind.first, kind.second);
    const auto kernel = [&](const char* name) { return nb::cast<u64>(loaded[name]); };
    queue_.kernels[kind] = {kernel("push"), kernel("one_shot"), kernel("two_shot"), kernel("move")};
  }
  kernels_ = &queue_.kernels[kind];
  if (!queue_.setup) engine_.attr("set_up")();

  flight_.ticket = ticket_of(signature.call), flight_.signature = signature;
  flight_.held.reserve(4 + 2 * size_);
  const nb::object graph = captured ? engine_.attr("open_graph")(stream_) : nb::object();
  if (!captured) queue_.flights.follow(stream_);
  try {
    for (const Array* array : own_) {
      if (!array) continue;
      flight_.held.push_back(nb::borrow(array->keeper()));
      if (!captured && array->producer.value_or(stream_) != stream_) engine_.attr("follow")(stream_, *array->producer);
    }
    serial_ = queue_.flights.added() + 1;
    queue_kernels();
  } catch (const Halted&) {
    // Peers hold this rank's arrays until they acknowledge a failure, so it needs one.
    queue_.member.abort("closed in the middle of a call");
    queue_.raised_in = flight_.ticket, announced_ = false;
    commit(graph);
    throw;
  } catch (const std::exception&) {
    queue_.raised_in = flight_.ticket, announced_ = false;
    commit(graph);
    throw;
  }
  commit(graph);
  const u64 bytes = std::max(call_.sends.start(size_), call_.receives.start(size_));
  ++queue_.calls, queue_.captured_calls += captured, queue_.bytes += bytes;
  ++queue_.unswept_calls, queue_.unswept_bytes += bytes;
  sweep();
}

// Whichever way it goes, the ranks first compare their signatures in a step on the host.
void GpuCall::queue_kernels() {
  Member& member = queue_.member;
  const GpuSetup& setup = *queue_.setup;
  const Traits& traits = call_.traits;
  Schedule& schedule = queue_.schedule;
  if (traits.rows == Rows::kExchanged) {
    schedule.assign(traits.collective, size_, 0, member.agree(call_.sends, call_.receives));
  } else {
    const Partition& pieces = traits.rows == Rows::kJoined ? call_.receives : call_.sends;
    const u32 count = traits.rows != Rows::kKept ? size_ : traits.collective != Collective::BARRIER;
    u64 lengths[kMaxRanks];
    for (u32 rank = 0; rank < count; ++rank) lengths[rank] = pieces.bytes(rank);
    schedule.assign(traits.collective, size_, call_.root, {lengths, count});
  }
  if (schedule.transfers.empty()) {
    LazyGilRelease gil;
    member.step({}, gil);
    gil.before_blocking();
    const DeviceBarrier barrier(setup, queue_.api, member, gil, flight_.ticket, stream_, captured);
    barrier.enter();
    if (!barrier.spins) barrier.leave();
    return;
  }
  if (const Array* input = call_.overwritten()) flight_.overwritten = nb::borrow(input->object), flight_.address = input->address;
  const Algorithm algorithm = setup.plan.algorithm(traits.collective, schedule.bytes, captured);
  if (algorithm == Algorithm::kPush || algorithm == Algorithm::kOneShot) return run_local(algorithm);
  find_arrays(setup.plan.spins[captured] || rank_ == 0);
  run_direct(algorithm);
}

// The data travels through the workspaces, so no peer needs to reach these arrays.
void GpuCall::run_local(Algorithm algorithm) {
  const GpuSetup& setup = *queue_.setup;
  const u64 bytes = call_.source->bytes(), staging = setup.staging(rank_);
  queue_.staged_calls += !call_.all_packed();
  LazyGilRelease gil;
  queue_.member.step({}, gil);
  gil.before_blocking();
  const DeviceBarrier barrier(setup, queue_.api, queue_.member, gil, flight_.ticket, stream_, captured);
  const auto place = [&](const Array* array) { return reinterpret_cast<u8*>(array->packed ? array->address : staging); };
  LocalArguments<DeviceComm> arguments{barrier.comm, place(call_.source), place(call_.target), bytes,
                                       call_.target->packed ? take_serial(barrier) : 0};
  if (!call_.source->packed) copy(0, 0, bytes, staging);
  const bool pushes = algorithm == Algorithm::kPush;
  queue_.api.launch(pushes ? kernels_->push : kernels_->one_shot, setup.plan.blocks(algorithm, bytes),
                    pushes ? PUSH_THREADS : THREADS, &arguments, stream_);
  if (!call_.target->packed) copy(1, 0, bytes, staging);
}

// Declares this rank's arrays, and learns where everybody's are. A rank that does no work can only
// test the addresses.
void GpuCall::find_arrays(bool works) {
  Member& member = queue_.member;
  const GpuSetup& setup = *queue_.setup;
  const u64 group = setup.plan.groups[rank_];
  const auto declare = [&](const Array* array) {
    if (!array || !array->packed || setup.through_host) return BufferDesc{};
    return queue_.directory.declare(queue_.handles, array->address, array->bytes(), member.block.peers & ~group, flight_.held);
  };
  BufferDesc own[2];
  own[1] = declare(call_.target);
  // In place, a piece of an all_to_all would be overwritten before its reader has had it.
  if (!call_.in_place()) own[0] = declare(call_.source);
  else if (call_.traits.rows != Rows::kExchanged) own[0] = own[1];
  queue_.symmetric_calls += own[0].row == BufferDesc::kSymmetric || own[1].row == BufferDesc::kSymmetric;
  LazyGilRelease gil;
  member.step(bytes_of(own), gil);
  gil.acquire();

  u64 fresh[2] = {};
  bool opened = true, lost = false;
  for (u32 rank = 0; rank < size_; ++rank) {
    BufferDesc theirs[2];
    std::memcpy(theirs, member.inbox(rank), sizeof theirs);
    for (u32 side : {0, 1}) {
      u64& address = arrays_[rank][side] = theirs[side].address;
      fresh[side] |= theirs[side].is_new ? bit(rank) : 0;
      if (!works || !address || group & bit(rank)) continue;
      const bool again = side && address == theirs[0].address;
      address = again ? arrays_[rank][0] : queue_.directory.reach(queue_.handles, rank, theirs[side], flight_.held);
      if (!address) opened = false, lost |= !theirs[side].is_new;
    }
  }
  if (fresh[0] | fresh[1]) {
    // If any rank cannot open any new handle, they are all staged, now and from now on.
    member.step(bytes_of(opened), gil);
    gil.acquire();
    for (u32 rank = 0; rank < size_; ++rank) opened &= *member.inbox(rank);
    for (u32 side : {0, 1}) {
      if (own[side].is_new) queue_.handles.attr("announce")(own[side].key, opened);
      for_each_rank(opened ? 0 : fresh[side], [&](u32 rank) { arrays_[rank][side] = 0; });
    }
  }
  if (lost && member.block.halted()) throw Halted{};  // its owner has gone in the middle of the call
  if (lost) queue_.api.raise("a peer's memory can no longer be mapped");
}

// Peers work on these arrays. One that they cannot reach goes through its owner's staging, and then
// the call goes in rounds: a stretch of every transfer in each.
void GpuCall::run_direct(Algorithm algorithm) {
  const GpuSetup& setup = *queue_.setup;
  const Schedule& schedule = queue_.schedule;
  u64 staged[2] = {};
  for (u32 side : {0, 1})
    for_each_rank(schedule.ranks[side], [&](u32 rank) { staged[side] |= arrays_[rank][side] ? 0 : bit(rank); });
  flight_.in_rounds = staged[0] | staged[1];
  queue_.staged_calls += bool((staged[0] | staged[1]) & bit(rank_));
  const u64 width = flight_.in_rounds ? (setup.staging_bytes - target_staging()) / schedule.pieces / 256 * 256 : schedule.longest;

  LazyGilRelease gil;
  gil.before_blocking();
  const DeviceBarrier barrier(setup, queue_.api, queue_.member, gil, flight_.ticket, stream_, captured);
  for (u64 start = 0; start < schedule.longest; start += width) {
    const auto stage = [&](u32 side) {
      if (!(staged[side] & bit(rank_))) return;
      for (const Transfer& transfer : schedule.transfers)
        if (const Ends& ends = transfer.ends[side]; ends.ranks & bit(rank_) && transfer.bytes > start)
          copy(side, ends.offset + start, std::min(transfer.bytes - start, width), locate(ends, rank_, side, start, width));
    };
    stage(0);
    launch_moves(barrier, algorithm, start, width, start + width >= schedule.longest && !(staged[1] & bit(rank_)));
    stage(1);
  }
}

// `last`: nothing of the call follows in the stream.
void GpuCall::launch_moves(const DeviceBarrier& barrier, Algorithm algorithm, u64 start, u64 width, bool last) {
  const GpuPlan& plan = queue_.setup->plan;
  const Schedule& schedule = queue_.schedule;
  Moves moves(barrier.comm);
  const auto launch = [&] {
    u64 bytes = 0, tiles = 0;
    for (const Move& move : std::span(moves.moves, moves.count)) bytes += move.bytes, tiles += plan.blocks(algorithm, move.bytes);
    if (algorithm == Algorithm::kTwoShot)
      queue_.api.launch(kernels_->two_shot, plan.blocks(algorithm, schedule.bytes / size_), THREADS, &moves, stream_);
    else
      queue_.api.launch(kernels_->move, barrier.spins ? plan.meeting_blocks(bytes) : tiles, THREADS, &moves, stream_);
    moves.count = 0;
  };

  if (algorithm == Algorithm::kMove) barrier.enter();
  for (const Transfer& transfer : schedule.transfers) {
    if (transfer.bytes <= start) continue;
    const auto [offset, bytes] = transfer.part(std::min(transfer.bytes - start, width), rank_, barrier.spins ? size_ : 1);
    if (!bytes) continue;
    u64 ends[2][kMaxRanks];
    size_t counts[2] = {};
    for (u32 side : {0, 1})
      for_each_rank(transfer.ends[side].ranks, [&, offset = offset](u32 rank) {
        ends[side][counts[side]++] = locate(transfer.ends[side], rank, side, start, width) + offset;
      });
    if (!moves.has_room(counts[0] + counts[1])) launch();
    moves.add({ends[0], counts[0]}, {ends[1], counts[1]}, bytes);
  }
  // Where ranks spin, the last kernel also leaves, which saves a launch.
  moves.then_meet = barrier.spins, moves.serial = last ? take_serial(barrier) : 0;
  if (barrier.spins || moves.count) launch();
  if (!barrier.spins) barrier.leave();
}

// Into staging from the source, or out of it to the target.
void GpuCall::copy(u32 side, u64 start, u64 bytes, u64 staging) const {
  const Array& array = *own_[side];
  StridedCopy arguments(array.address, array.packed ? Axes{{array.bytes(), 1}} : axes_[side], start, bytes, staging, side);
  queue_.api.launch(queue_.setup->strided, arguments.blocks(), THREADS, &arguments, stream_);
}

// Where a staged target starts. A call that keeps its rows works in place, in half as many rounds.
u64 GpuCall::target_staging() const { return call_.traits.rows == Rows::kKept ? 0 : queue_.setup->staging_bytes / 2; }

u64 GpuCall::locate(const Ends& ends, u32 rank, u32 side, u64 start, u64 width) const {
  const GpuSetup& setup = *queue_.setup;
  if (arrays_[rank][side]) return arrays_[rank][side] + ends.offset + start;
  return setup.staging(rank) + side * target_staging() + ends.piece * width;
}

// For the call's last kernel, in the place of an event, which would cost the host as much again.
u64 GpuCall::take_serial(const DeviceBarrier& barrier) {
  announced_ = barrier.spins && !captured && queue_.setup->announces;
  return announced_ ? serial_ : 0;
}

void GpuCall::commit(nb::handle graph) {
  if (graph.is_valid()) graph(flight_.to_python());
  else if (announced_) queue_.flights.push(std::move(flight_)), queue_.flights.lead_replays(stream_);
  else queue_.flights.add(std::move(flight_), stream_);
}

// After a failure a finished call proves nothing, and the ledger decides when to let go.
void GpuCall::sweep() {
  InflightOps& flights = queue_.flights;
  if (captured || (queue_.unswept_calls < kSweepCalls && queue_.unswept_bytes < kSweepBytes)) return;
  queue_.unswept_calls = queue_.unswept_bytes = 0;
  const u64 finished = flights.count_finished(flights.added() - 1);
  if (!queue_.member.block.halted()) flights.land(finished);
}

}  // namespace clique
