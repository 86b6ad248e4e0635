// Kernels of one block that go before and after the ones that move data.
#include "spin.cuh"

namespace clique {

using Attendance = BarrierArguments<Meeting>;

// Spins until every rank's stream has got here.
extern "C" __global__ void meet(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  const u32 epoch = next_barrier_epoch(meeting);
  // A kernel before this one may have skipped its part, so peers must not be told that it is done.
  if (__syncthreads_or(meeting.stopped())) return meeting.abandon();
  // It may have written peers' memory, which over a link only a release orders before the flag.
  if (!meeting.one_gpu) __threadfence_system();
  barrier<Purpose::kBeforePeerWrites>(meeting, epoch);
}

// Runs on the rank that works for all, once the others are through their gates or events. A
// failure forces the gates, so being through does not mean that they came.
extern "C" __global__ void admit(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  const u32 rank = threadIdx.x;
  u32 ticket = meeting.ticket;
  if (call.at_gates && rank < meeting.size) ticket = load_relaxed(&meeting.block(rank).arrive.passed);
  if (rank < meeting.size && !meeting.halted() && ticket != meeting.ticket)
    meeting.fail(Failure::MISMATCH, 1ull << rank, 0, ticket);
  __syncthreads();
  if (rank == 0) meeting.stopped() ? meeting.abandon() : meeting.begin();
}

// Shuts the arrival gates for the next round, and only then lets the waiting streams go.
extern "C" __global__ void dismiss(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  const u32 rank = threadIdx.x;
  if (rank < meeting.size) store_relaxed(&meeting.block(rank).arrive.passed, 0u);
  if (rank == 0) store_relaxed(&meeting.control->rounds, now_ns());
  __syncthreads();
  if (rank < meeting.size && call.at_gates >> rank & 1)
    store_release(&meeting.block(rank).release.passed, 1);
  // A failure forces the gates, so peers may have gone on before the work was done.
  if (rank == blockDim.x - 1 && !meeting.halted())
    store_relaxed(&meeting.space(meeting.rank).completed, meeting.ticket);
}

// Runs on a receiver that is through its lane's gate, and shuts the gate. In replays of different
// graphs, the sender has opened it for another message.
extern "C" __global__ void accept(const __grid_constant__ Attendance call) {
  const Meeting& meeting = call.meeting;
  if (threadIdx.x) return;
  u32* const gate = &meeting.block(meeting.rank).lanes[__ffsll(call.at_gates) - 1].ready.passed;
  const u32 ticket = load_relaxed(gate);
  if (ticket != meeting.ticket && !meeting.halted())
    meeting.fail(Failure::MISMATCH, call.at_gates, 0, ticket);
  store_relaxed(gate, 0u);
}

}  // namespace clique
