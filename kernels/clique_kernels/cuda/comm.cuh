// What every kernel knows of its clique. `shapes.py` sets the sizes.
#pragma once

#include "arguments.cuh"
#include "device.cuh"

namespace clique {

// The start of each rank's workspace, which all ranks map. A block only ever uses the parts with
// its own index, so neither the layout nor the epochs depend on a call's size. Flags and pads
// are doubled, and the epoch's parity picks the copy: a peer is never more than one epoch ahead.
struct Workspace {
  u32 barrier_epochs[MAX_BLOCKS];
  u32 push_epochs[MAX_BLOCKS];
  u32 probe[2][kMaxRanks];
  u64 looked_ns;  // when a kernel last found the clique sound: see `sound_lately`
  u32 stop;       // a kernel of some rank has seen the clique fail
  u32 reporting;
  u32 blocks_done;
  // After a failure, these sequence numbers tell the host what became of its calls: see `_gpu/outcome.py`.
  u32 begun;      // the last call in which this rank's kernels may have written an array
  u32 abandoned;  // the first that they gave up
  u32 completed;  // the last that this rank has carried out for peers at gates
  u32 lending[MAX_BLOCKS];  // peers know this rank's arrays, and it may be writing theirs
  u32 readers_done;         // see `last_reader`
  alignas(2048) u64 tally[3];  // encoded by this rank: bytes before, groups, and groups cast
  alignas(4096) u64 flags[2][MAX_BLOCKS][kMaxRanks];
  Pack locators[2][MAX_BLOCKS][kMaxRanks];
  ArrayTable tables[kMaxRanks];
  Pack pads[2][MAX_BLOCKS][PACKS][THREADS];
  // Then the inboxes: see inbox.cuh.
};
static_assert(sizeof(Workspace) == WORKSPACE_BYTES);

struct Comm : DeviceComm {
  __device__ Workspace& space(u32 of) const {
    return *reinterpret_cast<Workspace*>(workspaces + of * stride);
  }
  __device__ RankBlock& block(u32 of) const { return reinterpret_cast<RankBlock*>(control + 1)[of]; }
  __device__ bool stopped() const { return load_relaxed(&space(rank).stop); }

  __device__ void begin() const { store_relaxed(&space(rank).begun, seq); }
  __device__ bool has_abandoned() const { return load_relaxed(&space(rank).abandoned); }
  __device__ void abandon() const {
    if (!has_abandoned()) store_relaxed(&space(rank).abandoned, seq);
  }

  // Only once the failure record has it. A rank that gives up leaves its flags behind, and this
  // keeps a late peer from taking them for an invitation to write that rank's arrays.
  __device__ void stop_all() const {
#pragma unroll 1
    for (u32 of = 0; of < size; ++of) store_release(&space(of).stop, 1);
  }

  // Looks at the failure record itself, and leaves the answer where `stopped` finds it.
  __device__ bool halted() const {
    if (!load_relaxed(&control->halt)) return false;
    if (!stopped()) stop_all();
    return true;
  }

  // Fails the clique. Of the threads that try, the first writes the report, and `finish` may add to it.
  template <class Finish>
  __device__ void fail(u32 kind, u64 culprits, Finish finish) const {
    store_relaxed(&space(rank).stop, 1u);
    abandon();
    if (atomicExch(&space(rank).reporting, 1)) return;
    Report& report = block(rank).device_report;
    report.reporter = rank;
    report.ranks = culprits;
    report.mine.call = tag;
    report.mine.device = report.theirs.device = Device::CUDA;
    finish(report);
    store_release(&report.kind, kind);
    store_release(&control->halt, 1);
    stop_all();
  }

  __device__ void fail(u32 kind, u64 culprits) const {
    fail(kind, culprits, [](Report&) {});
  }

  __device__ void abort(u32 culprit, const char* text) const {
    fail(Failure::ABORTED, 1ull << culprit, [&](Report& report) {
      for (char* next = report.text; (*next++ = *text++);) {}
    });
  }

  __device__ void mismatch(u32 peer, u32 their_tag) const {
    fail(Failure::MISMATCH, 1ull << peer, [&](Report& report) { report.theirs.call = their_tag; });
  }
};

using LocalCall = LocalArguments<Comm>;

}  // namespace clique
