// A scatter's root would copy every piece by itself. Where the system allows it, each peer reads its
// piece from the root's array instead. Peers only read, so one that is left behind can harm nobody.
// The other collectives spread their copies over the ranks, and lose by the kernel's pinning of pages.
#include <sys/uio.h>

#include "shm/collectives.h"

namespace clique {

bool read_process(int pid, u8* to, const u8* from, size_t bytes) {
  const iovec own{to, bytes}, theirs{const_cast<u8*>(from), bytes};
  return process_vm_readv(pid, &own, 1, &theirs, 1, 0) == ssize_t(bytes);
}

bool scatter_directly(const Job& job, const Partition& pieces) {
  // A step after each round keeps a long call from looking like a late peer.
  constexpr size_t kRoundBytes = 16 << 20;
  const u32 me = job.rank(), root = job.call.root;
  Steps& steps = job.steps;
  *reinterpret_cast<const u8**>(steps.outbox(0)) = job.source;
  job.step();
  const u8* const piece = *reinterpret_cast<const u8* const*>(steps.inbox(root, 0)) + pieces.start(me);

  job.wrote = true;
  u8 whole = true;  // set-up has tried each process, but the kernel cannot read every kind of mapping
  for (size_t start = 0; whole && start < pieces.longest; start += kRoundBytes) {
    const size_t bytes = std::min(pieces.longest - start, kRoundBytes);  // they are equal
    if (me == root) copy(job.target + start, piece + start, bytes);
    else whole = read_process(job.tuning.pids[root], job.target + start, piece + start, bytes);
    steps.block.check_lives();  // a dead root's pid may have become another process's
    steps.check_loans(job.call);
    *steps.outbox(0) = whole;
    job.step();
    for (u32 rank = 0; rank < job.size(); ++rank) whole &= *steps.inbox(rank, 0);
  }
  return whole;
}

}  // namespace clique
