#include "gpu/gpu_queue.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "calls/norm.h"
#include "gpu/work.h"

namespace clique {
namespace {

// A look at the GPU's progress is not free, so the arrays of small calls are let go in batches.
constexpr u64 kSweepCalls = 16, kSweepBytes = 1 << 20;

}  // namespace

GpuQueue::GpuQueue(nb::handle member, nb::handle inflight, nb::handle directory, nb::object exports, bool holds_arrays,
                   bool has_threads, u64 own_process)
    : owners(nb::make_tuple(member, inflight, directory)), exports(exports), member(nb::cast<Member&>(member)),
      inflight(nb::cast<InflightOps&>(inflight)), directory(nb::cast<Directory&>(directory)), holds_arrays(holds_arrays),
      has_threads(has_threads), own_process(own_process) {}

void GpuQueue::log(const Signature& call) {
  // The thread that frees is waiting for the end of a call that another thread has begun.
  const auto is_begun = [&] {
    bool begun = false;
    for_each_rank(own_process, [&](u32 rank) { begun |= load_acquire(member.block.ranks[rank].logged) > call.call; });
    return begun;
  };
  while (freeing && !is_begun()) without_gil([] { usleep(50); });
  log_call(member.block.me, call);
  member.block.wake_sleepers();
  if (call.captured) return;
  eager_calls_end = call.call + 1, ++eager_calls;
  if (reasons_to_wait) await_peers(call);
}

void GpuQueue::await_peers(const Signature& call) {
  Block& block = member.block;
  LazyGilRelease gil;
  Asleep asleep(block.me);
  const auto may_go = [&] { return !reasons_to_wait || !waits_for_a_peer(); };
  wait_until(block, block.header.sleeping, gil, may_go, [&](u64 waited_ns) {
    asleep.note(waited_ns);
    const u64 late = late_for(block, call);
    say_awaited(block.me, late);
    Report report = blame(Failure::TIMEOUT, culprits_behind(block, late), call);
    report.waited_ns = waited_ns;
    if (late && waited_ns >= load_acquire(block.me.timeout_ns)) block.fail(report);
  });
}

bool GpuQueue::waits_for_a_peer() const {
  const Block& block = member.block;
  bool waits = false;
  for_each_rank(block.peers, [&](u32 peer) { waits |= load_acquire(block.ranks[peer].logged) < eager_calls_end; });
  return waits && !block.halted();
}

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
  if (call_.norm && !queue_.norm_kernels.contains(signature.dtype))
    queue_.norm_kernels[signature.dtype] = nb::cast<std::pair<u64, u64>>(engine_.attr("load_norm")(signature.dtype));
  if (!queue_.setup) engine_.attr("set_up")();

  op_.seq = seq_of(signature.call), op_.signature = signature;
  op_.held.reserve(4);
  const nb::object graph = captured ? engine_.attr("open_graph")(stream_) : nb::object();
  if (!captured) queue_.inflight.follow(stream_);
  const auto give_up = [&] {
    // Peers may use the arrays of a call that is half queued until they acknowledge the failure.
    queue_.raised_in = op_.seq, announced_ = false;
    hold_arrays(), commit(graph);
  };
  try {
    if (holds_arrays_) hold_arrays();
    for (const Array* array : own_)
      if (array && !captured && array->producer.value_or(stream_) != stream_) engine_.attr("follow")(stream_, *array->producer);
    if (call_.norm) prepare_norm();
    serial_ = queue_.inflight.added() + 1;
    queue_kernels();
  } catch (const Halted&) {
    queue_.member.abort("closed in the middle of a call");
    give_up();
    throw;
  } catch (const std::exception&) {
    give_up();
    throw;
  }
  commit(graph);
  const u64 bytes = std::max(call_.sends.start(size_), call_.receives.start(size_));
  ++queue_.calls, queue_.captured_calls += captured, queue_.bytes += bytes;
  ++queue_.unswept_calls, queue_.unswept_bytes += bytes;
  sweep();
}

void GpuCall::hold_arrays() {
  for (const Array* array : own_)
    if (array) op_.held.push_back(nb::borrow(array->keeper()));
}

void GpuCall::note_overwritten() {
  const auto noted = [&](nb::object array, u64 address, u64 bytes, const Axes& axes) -> Overwritten {
    if (holds_arrays_) return {array, address, {}};
    return {nb::weakref(array.attr("untyped_storage")()), address, axes.empty() ? Axes{{bytes, 1}} : axes};
  };
  if (const Array* const input = call_.overwritten())
    op_.overwritten[0] = noted(input->object, input->address, input->bytes(), input->packed ? Axes{} : axes_[1]);
  if (!call_.norm) return;
  const Operand& residual = call_.norm->operands[Norm::kResidual];
  op_.overwritten[1] = noted(residual.array, residual.address, residual.bytes, residual.axes);
  op_.copied_back = true;
}

void GpuCall::prepare_norm() {
  for (const Operand& operand : call_.norm->operands) {
    if (operand.keeper.is_valid() && holds_arrays_) op_.held.push_back(operand.keeper);
    if (operand.copy_keeper.is_valid() && holds_arrays_) op_.held.push_back(operand.copy_keeper);
  }
  for (const u64 producer : call_.norm->producers)
    if (!captured && producer != stream_) engine_.attr("follow")(stream_, producer);
}

void GpuCall::queue_kernels() {
  const GpuSetup& setup = *queue_.setup;
  const Traits& traits = call_.traits;
  const bool exchanges = traits.rows == Rows::kExchanged;
  const u64 sent = call_.sends.start(size_), received = call_.receives.start(size_);
  const u64 bytes = exchanges ? received * size_ : std::max(sent, received);
  if (!bytes && !exchanges) {
    queue_.log(op_.signature);
    LazyGilRelease gil;
    gil.before_blocking();
    const DeviceBarrier barrier(setup, queue_.api, queue_.member, gil, op_.signature, stream_);
    barrier.enter();
    if (!barrier.spins) barrier.leave(take_serial(barrier));
    return;
  }
  if (exchanges && call_.sends.bytes(rank_) != call_.receives.bytes(rank_)) {
    Report report = blame(Failure::MISMATCH, bit(rank_), op_.signature);
    describe_lengths(report, rank_, rank_, call_.sends.bytes(rank_), call_.receives.bytes(rank_));
    queue_.member.block.fail(report);
    throw Halted{};
  }
  note_overwritten();
  const Algorithm algorithm = setup.plan.algorithm(traits.collective, bytes, captured);
  const Norm* const norm = call_.norm.get();
  if (norm && setup.plan.fuses(norm->rows.rows, norm->row_bytes(), captured)) return run_local(Algorithm::kPushNorm);
  is_followed_ = norm;
  if (algorithm == Algorithm::kPush || algorithm == Algorithm::kOneShot) run_local(algorithm);
  else run_direct(algorithm, bytes);
  if (!norm) return;
  const u64 kernel = queue_.norm_kernels[op_.signature.dtype].second;
  without_gil([&] { norm->queue(queue_.api, kernel, setup.strided, stream_, setup.launches_early); });
}

// The data travels through the workspaces, so no peer needs to reach these arrays.
void GpuCall::run_local(Algorithm algorithm) {
  const GpuSetup& setup = *queue_.setup;
  const u64 bytes = call_.source->bytes();
  queue_.staged_calls += !call_.all_packed();
  const Norm* const norm = algorithm == Algorithm::kPushNorm ? call_.norm.get() : nullptr;
  const u64 kernel = norm ? queue_.norm_kernels[op_.signature.dtype].first : algorithm == Algorithm::kPush ? kernels_->push : kernels_->one_shot;
  is_followed_ |= !call_.target->packed || (norm && std::ranges::any_of(norm->operands, [](const Operand& each) { return !each.axes.empty(); }));
  queue_.log(op_.signature);
  LazyGilRelease gil;
  gil.before_blocking();
  const DeviceBarrier barrier(setup, queue_.api, queue_.member, gil, op_.signature, stream_);
  const auto place = [&](const Array* array) { return reinterpret_cast<u8*>(array->packed ? array->address : setup.staging); };
  const auto launch = [&](u32 blocks, u32 threads, auto arguments, u32 cluster = 1) {
    queue_.api.launch(kernel, blocks, threads, &arguments, stream_, setup.launches_early, cluster);
  };
  if (!call_.source->packed) copy(0, 0, bytes, setup.staging);
  if (norm) {
    const u32 split = setup.plan.split(norm->rows.rows, norm->row_bytes());
    NormArguments<DeviceComm> arguments{barrier.comm, norm->rows, take_serial(barrier), split};
    arguments.norm.source = place(call_.source), arguments.norm.target = place(call_.target);
    norm->around_kernel(queue_.api, setup.strided, stream_, false, [&] {
      launch(norm->rows.rows << split, row_threads(divide_up(norm->row_bytes(), 1 << split)), arguments, 1 << split);
    });
  } else {
    const u32 blocks = setup.plan.blocks(algorithm, bytes);
    launch(blocks, algorithm == Algorithm::kPush ? row_threads(divide_up(bytes, blocks)) : THREADS,
           LocalArguments<DeviceComm>{barrier.comm, place(call_.source), place(call_.target), bytes, take_serial(barrier)});
  }
  if (!call_.target->packed) copy(1, 0, bytes, setup.staging);
}

// An array that the workers cannot reach goes through staging, which no peer needs to know.
void GpuCall::declare_arrays(u64 round_bytes) {
  const GpuSetup& setup = *queue_.setup;
  const u64 workers = setup.plan.spins[captured] ? queue_.member.block.peers : bit(0);
  const auto declare = [&](u64 address, u64 bytes, nb::handle array) {
    const Sharing sharing{workers & ~setup.plan.groups[rank_], captured, array};
    return queue_.directory.declare(queue_.exports, address, bytes, sharing, op_.held);
  };
  const Rows rows = call_.traits.rows;
  u64 lengths[2] = {};
  for (u32 side : {1, 0}) {
    const Array* const array = own_[side];
    if (!array || !array->bytes()) continue;
    std::optional<BufferDesc> buffer;
    if (side || !call_.in_place()) {
      if (array->packed && !setup.through_host) buffer = declare(array->address, array->bytes(), array->object);
    } else if (!staged_[1] && rows != Rows::kExchanged) {
      buffer = buffers_[1];  // but a piece of an all_to_all would be overwritten before it is read
    }
    if (buffer) buffers_[side] = *buffer;
    else staged_[side] = true, lengths[side] = rows == Rows::kKept ? round_bytes : array->bytes();
  }
  queue_.symmetric_calls += buffers_[0].region || buffers_[1].region;
  if (!staged_[0] && !staged_[1]) return;

  ++queue_.staged_calls;
  // A call that keeps its rows works in place.
  const u64 target_start = rows == Rows::kKept ? 0 : divide_up(lengths[0], 256) * 256;
  const u64 needed = std::max(lengths[0], target_start + lengths[1]);
  op_.copied_back |= staged_[1] && (rows != Rows::kKept || !staged_[0]);
  u64 staging = setup.staging;
  if (needed > setup.staging_bytes) {
    const auto [address, keep] = nb::cast<std::tuple<u64, nb::object>>(engine_.attr("staging")(needed));
    staging = address, op_.held.push_back(keep);
  }
  const std::optional<BufferDesc> declared = declare(staging, needed, nb::none());
  if (!declared) queue_.api.raise("this rank's staging cannot be shared with its peers");
  const BufferDesc& whole = *declared;
  if (staged_[0]) buffers_[0] = whole;
  if (staged_[1]) buffers_[1] = {whole.address + target_start, whole.locator + target_start, whole.region};
}

// Peers work on these arrays. The rounds depend on the size alone, and bound the staging.
void GpuCall::run_direct(Algorithm algorithm, u64 bytes) {
  const GpuSetup& setup = *queue_.setup;
  const bool keeps_rows = call_.traits.rows == Rows::kKept;
  const u64 round_bytes = keeps_rows ? std::min(bytes, setup.round_bytes) : bytes;
  declare_arrays(round_bytes);
  if (setup.through_host && !keeps_rows) engine_.attr("map_host_staging")();
  queue_.log(op_.signature);
  op_.in_rounds = round_bytes < bytes;

  LazyGilRelease gil;
  gil.before_blocking();
  const DeviceBarrier barrier(setup, queue_.api, queue_.member, gil, op_.signature, stream_);
  u64 start = 0;
  do {
    const u64 length = std::min(round_bytes, bytes - start);
    const auto stage = [&](u32 side) {
      if (staged_[side]) copy(side, start, keeps_rows ? length : own_[side]->bytes(), buffers_[side].address);
    };
    stage(0);
    launch_moves(barrier, algorithm, start, length, start + length == bytes && !staged_[1]);
    stage(1);
  } while ((start += round_bytes) < bytes);
}

// `last`: nothing of the call follows in the stream.
void GpuCall::launch_moves(const DeviceBarrier& barrier, Algorithm algorithm, u64 start, u64 bytes, bool last) {
  const GpuSetup& setup = *queue_.setup;
  const Rows rows = call_.traits.rows;
  const u32 workers = barrier.spins ? size_ : 1;
  Moves moves(barrier.comm);
  const Share share(call_.traits, size_, call_.root, rows == Rows::kSplit ? call_.sends : call_.receives, bytes,
                    rank_ % workers, workers, moves.table);
  moves.work = share.work, moves.answers = reinterpret_cast<const u64*>(setup.answers);
  moves.bytes = std::max<u64>(bytes, share.work.exchanges ? call_.sends.start(size_) : 0);
  const u64 serial = last ? take_serial(barrier) : 0;
  moves.spins = barrier.spins, moves.serial = barrier.spins ? serial : 0;
  for (u32 worker = 0; worker < workers; ++worker) {
    for (u32 side : {0, 1}) moves.table.rows[worker].arrays[side] = locator(side, worker) + (own_[side] && !staged_[side] ? start : 0);
    if (!share.work.exchanges || !barrier.spins) continue;
    moves.table.rows[worker].arrays[0] += call_.sends.start(worker);
    if (worker != rank_) moves.table.rows[worker].arrays[1] = kIsAddress | call_.sends.bytes(worker);
  }

  const auto launch = [&](u64 kernel, u32 blocks) { queue_.api.launch(kernel, blocks, THREADS, &moves, stream_, setup.launches_early); };
  if (algorithm == Algorithm::kTwoShot) return launch(kernels_->two_shot, setup.plan.blocks(algorithm, bytes / size_));
  barrier.enter(moves, call_);
  // Where ranks spin, this kernel also leaves, which saves a launch.
  if (barrier.spins) return launch(kernels_->move, setup.plan.move_grid(share.bytes));
  // Rank 0 does not know how long the other ranks' pieces of an all_to_all are.
  const u32 blocks = share.work.exchanges ? setup.plan.move_blocks * size_ : setup.plan.blocks(algorithm, share.tiles * TILE_BYTES);
  if (!rank_) launch(kernels_->move, blocks);
  barrier.leave(serial);
}

u64 GpuCall::locator(u32 side, u32 worker) const {
  if (queue_.setup->plan.groups[rank_] & bit(worker)) return kIsAddress | buffers_[side].address;
  return queue_.directory.locator(buffers_[side], worker);
}

// Into staging from the source, or out of it to the target.
void GpuCall::copy(u32 side, u64 start, u64 bytes, u64 staging) const {
  const Array& array = *own_[side];
  StridedCopy arguments(array.address, array.packed ? Axes{{array.bytes(), 1}} : axes_[side], start, bytes, staging, side);
  queue_.api.launch(queue_.setup->strided, arguments.blocks(), THREADS, &arguments, stream_);
}

// For the call's last kernel, in the place of an event, which would cost the host as much again.
u64 GpuCall::take_serial(const DeviceBarrier& barrier) {
  announced_ = !is_followed_ && barrier.can_announce() && !captured && queue_.setup->announces;
  return announced_ ? serial_ : 0;
}

void GpuCall::commit(nb::handle graph) {
  if (graph.is_valid()) graph(op_.to_python());
  else if (announced_) queue_.inflight.push(std::move(op_)), queue_.inflight.lead_replays(stream_);
  else queue_.inflight.add(std::move(op_), stream_);
}

// After a failure a finished call proves nothing, and `_gpu/inflight.py` decides when to let go.
void GpuCall::sweep() {
  InflightOps& inflight = queue_.inflight;
  if (captured || (queue_.unswept_calls < kSweepCalls && queue_.unswept_bytes < kSweepBytes)) return;
  queue_.unswept_calls = queue_.unswept_bytes = 0;
  const u64 finished = inflight.count_finished(inflight.added() - 1);
  if (!queue_.member.block.halted()) inflight.retire(finished);
}

}  // namespace clique
