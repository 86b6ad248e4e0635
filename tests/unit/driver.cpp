// The host protocol without Python, for ThreadSanitizer and for other CPUs: threads are the ranks.
// It runs the scenarios that its arguments name.
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "shm/collectives.h"
#include "shm/p2p_ring.h"

namespace clique::baseline {
Loop find(u8 dtype, u8 op);
}

using namespace clique;

namespace {

constexpr u32 kMostRanks = 3, kRounds = 45;
constexpr u64 kFirstStep = (1ull << 32) - 50;
constexpr size_t kSliceBytes = 2048;
const Tuning kTuning{4096, kSliceBytes};
constexpr size_t kRingBytes = 4096, kLongest = 5000;
constexpr size_t kCounts[] = {0, 1, 500, 501, 1024, 1025, 1536, 1537, kLongest};

struct Shared {
  Header header;
  RankBlock ranks[kMostRanks];
  u8 arena[2 * kMostRanks * kMostRanks * kSliceBytes];
  alignas(64) u8 rings[kMostRanks * kMostRanks * (P2pRing::kRingHeaderBytes + kRingBytes)];
  float symmetric[kMostRanks][kLongest];
};

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::_Exit(1);
}

using Floats = std::vector<float>;

u8* bytes(float* values) { return reinterpret_cast<u8*>(values); }

struct Rank {
  Rank(Shared& shared, u32 me, u32 size)
      : shared(shared), me(me), size(size), block(&shared, me, size), steps(block, kFirstStep) {
    store_release(block.me.timeout_ns, 60'000'000'000);
    steps.use_arena(shared.arena, size * kTuning.slice_bytes);
    block.spins = size == 2 ? 16 : 0;
  }

  template <class Round>
  void rounds(Round body) {
    for (round = 0; round < kRounds; ++round) {
      if (round % 7 == me) usleep(1000);  // long enough for the others to fall asleep
      body(kCounts[round % std::size(kCounts)]);
    }
  }

  Job job(u8 collective, float* source, float* target, u32 root = 0, size_t count = 0) {
    call = {};
    call.call = round, call.count = count, call.collective = collective, call.root = root;
    return {steps, call, waiter, kTuning, sum, bytes(source), bytes(target)};
  }

  // Elements `start` on of a rank's input in this round. The extra one gives it an address.
  Floats values(u32 rank, size_t count, size_t start = 0) const {
    Floats x(count + 1);
    for (size_t i = 0; i < count; ++i) x[i] = (rank + 0.1f) / (start + i + round + 1);
    return x;
  }

  Floats sums(size_t count, size_t start = 0) const {
    Floats total = values(0, count, start);
    for (u32 rank = 1; rank < size; ++rank) {
      const Floats x = values(rank, count, start);
      for (size_t i = 0; i < count; ++i) total[i] += x[i];
    }
    return total;
  }

  template <class Count>
  Partition pieces(Count count) const {
    return Partition(size, [&](u32 rank) { return count(rank) * sizeof(float); });
  }

  Shared& shared;
  const u32 me, size;
  Block block;
  Steps steps;
  Waiter waiter;
  Signature call;
  Loop sum = baseline::find(DType::FLOAT32, Op::SUM);
  u32 round = 0;
};

void expect(const float* got, const Floats& want, const char* what) {
  require(std::equal(want.begin(), want.end() - 1, got), what);
}

void all_reduces(Rank& r) {
  const auto once = [&](size_t count) {
    Floats x = r.values(r.me, count);
    all_reduce(r.job(Collective::ALL_REDUCE, x.data(), x.data(), 0, count), count * sizeof(float));
    expect(x.data(), r.sums(count), "a sum");
  };
  r.rounds(once);
  // All ranks race to report a mismatch, and must read one whole report.
  try {
    once(10 + r.me);
    require(false, "a mismatch went unnoticed");
  } catch (const Halted&) {
    const Report& report = *r.block.failure_report();
    require(report.kind == Failure::MISMATCH && report.mine.count == 10 + report.reporter &&
                report.theirs.count == 10u + std::countr_zero(report.ranks),
            "the report");
  }
}

// Back to back, so that each finds the boxes as another has left them.
void pieces(Rank& r) {
  r.rounds([&](size_t count) {
    using namespace Collective;
    const u32 me = r.me, root = r.round / 2 % r.size;
    const auto between = [&](u32 from, u32 to) { return count / (1 + from + 2 * to); };
    const Partition even = r.pieces([&](u32) { return count; });
    const Partition sends = r.pieces([&](u32 to) { return between(me, to); });
    const Partition receives = r.pieces([&](u32 from) { return between(from, me); });
    Floats x = r.values(me, r.size * count), out(x.size());
    float* const on_root = me == root ? out.data() : nullptr;

    all_to_all(r.job(ALL_TO_ALL, x.data(), out.data()), sends, receives);
    for (u32 from = 0; from < r.size; ++from) {
      const size_t start = r.pieces([&](u32 to) { return between(from, to); }).start(me) / 4;
      const Floats want = r.values(from, between(from, me), start);
      expect(&out[receives.start(from) / 4], want, "all_to_all");
    }
    reduce_scatter(r.job(REDUCE_SCATTER, x.data(), out.data()), even);
    expect(out.data(), r.sums(count, me * count), "reduce_scatter");
    for (const u8 collective : {GATHER, ALL_GATHER}) {
      float* const target = collective == GATHER ? on_root : out.data();
      std::ranges::fill(out, 0);
      all_gather(r.job(collective, x.data(), target, root), even);
      for (u32 from = 0; target && from < r.size; ++from)
        expect(&out[from * count], r.values(from, count), "a gather");
    }
    scatter(r.job(SCATTER, on_root ? x.data() : nullptr, out.data(), root), even);
    expect(out.data(), r.values(root, count, me * count), "scatter");
    reduce(r.job(REDUCE, x.data(), on_root, root), even.longest);
    if (on_root) expect(on_root, r.sums(count), "reduce");
    broadcast(r.job(BROADCAST, on_root ? x.data() : nullptr, x.data(), root), even.longest);
    expect(x.data(), r.values(root, count), "broadcast");
  });
}

bool reduce_own_copy(Rank& r, size_t count) {
  const std::vector<Region> regions{{1, bytes(r.shared.symmetric[0]), kLongest * sizeof(float)}};
  float* const own = r.shared.symmetric[r.me];
  std::copy_n(r.values(r.me, count).begin(), count, own);
  return reduce_symmetric(r.job(Collective::ALL_REDUCE, own, own), regions, count * sizeof(float));
}

void symmetric(Rank& r) {
  r.rounds([&](size_t count) {
    require(reduce_own_copy(r, count), "the arrays were not found");
    expect(r.shared.symmetric[r.me], r.sums(count), "a symmetric sum");
    if (count * sizeof(float) <= kInlineBytes) return;
    // With an ordinary array on one rank or on all. A reduce has an algorithm of its own.
    const std::vector<Region> regions{{1, bytes(r.shared.symmetric[0]), kLongest * sizeof(float)}};
    for (const bool to_all : {true, false}) {
      Floats ordinary = r.values(r.me, count);
      float* const x = r.round % 2 || r.me == r.round / 2 % r.size ? ordinary.data() : r.shared.symmetric[r.me];
      std::copy_n(r.values(r.me, count).begin(), count, x);
      const Job job = r.job(to_all ? Collective::ALL_REDUCE : Collective::REDUCE, x, to_all || !r.me ? x : nullptr);
      require(!reduce_symmetric(job, regions, count * sizeof(float)), "an ordinary array went unnoticed");
      (to_all ? all_reduce : reduce)(job, count * sizeof(float));
      if (job.target) expect(x, r.sums(count), "a mixed sum");
    }
  });
}

// Rank 1 is closed while it waits for rank 0, which is still reading its array.
void closing(Rank& r) {
  static thread_local RankBlock* lender;
  lender = &r.block.ranks[1];
  if (r.me == 0) {
    r.sum = [](const u8* const*, u32, u8* const*, u32, size_t) {
      const u64 last = load_acquire(lender->slots[1].step) + 1;
      while (load_acquire(lender->slots[0].step) != last) sched_yield();
      store_release(lender->state, State::LEFT);
    };
  }
  try {
    reduce_own_copy(r, kLongest);
    require(false, "an array was read after its rank had left");
  } catch (const Halted&) {
    if (r.me == 0) require(r.block.failure_report()->ranks == bit(1), "the culprit");
  }
}

// A ring. Tag 0 is posted and collected on a second thread, and tag 1 overtakes it.
void mail(Rank& r) {
  P2pRing mail(r.block, r.shared.rings, kRingBytes);
  const u32 after = (r.me + 1) % r.size, before = (r.me + r.size - 1) % r.size;
  r.rounds([&](size_t count) {
    const auto message = [&](u8 collective, u32 tag, Floats& x) {
      Signature call{};
      call.call = tag, call.collective = collective;
      call.root = collective == Collective::SEND ? after : before;
      return Message{call, bytes(x.data()), count * sizeof(float)};
    };
    Floats sent[] = {r.values(r.me, count), r.values(r.me, count, 7)};
    Floats got[] = {Floats(count + 1), Floats(count + 1)};
    for (u32 tag : {0, 1}) mail.post(message(Collective::SEND, tag, sent[tag]));
    std::jthread progress([&] {
      Waiter waiter;
      for (size_t left = 3; left;) left -= mail.collect(waiter).size();
    });
    if (r.round % 2) mail.post(message(Collective::RECV, 0, got[0]));
    mail.transfer(message(Collective::RECV, 1, got[1]), r.waiter);
    if (r.round % 2 == 0) mail.post(message(Collective::RECV, 0, got[0]));
    progress.join();
    for (u32 tag : {0, 1}) expect(got[tag].data(), r.values(before, count, 7 * tag), "a message");
  });
}

// Halving a half exercises its widening, its rounding to even and its subnormals.
void check_halves() {
  std::vector<u16> x(0x7c00), zeros(x.size()), halved(x.size());
  for (size_t bits = 0; bits < x.size(); ++bits) x[bits] = bits;
  const u8* sources[] = {reinterpret_cast<u8*>(x.data()), reinterpret_cast<u8*>(zeros.data())};
  u8* const target = reinterpret_cast<u8*>(halved.data());
  for (auto [dtype, exponent_one] : {std::pair{DType::FLOAT16, 0x400u}, {DType::BFLOAT16, 0x80u}}) {
    baseline::find(dtype, Op::AVG)(sources, 2, &target, 1, 2 * x.size());
    for (u32 bits = 0; bits < x.size(); ++bits) {
      const u32 rounded = bits / 2 + (bits % 4 == 3);
      require(halved[bits] == (bits < 2 * exponent_one ? rounded : bits - exponent_one), "a half");
    }
  }
}

void check_streaming() {
  std::vector<u8> from(30000), to;
  for (size_t i = 0; i < from.size(); ++i) from[i] = i % 251 + 1;
  std::vector<Copy> copies{copy_for(SIZE_MAX)};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) copies = {stream, stream_lines};
#endif
  for (const Copy streaming : copies) {
    for (size_t offset = 0; offset < 70; ++offset) {
      for (const size_t length : {3 * offset, 7000 + 311 * offset}) {  // `stream` starts at 8 KiB
        std::vector<u8> want(from.size() + 100);
        to = want;
        std::copy_n(&from[3], length, &want[offset]);
        streaming(&to[offset], &from[3], length);
        require(to == want, "a streaming copy");
      }
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::map<std::string, void (*)(Rank&)> scenarios{{"all_reduce", all_reduces},
                                                         {"pieces", pieces},
                                                         {"symmetric", symmetric},
                                                         {"closing", closing},
                                                         {"mail", mail}};
  check_halves();
  check_streaming();
  for (const std::string name : std::span(arguments + 1, count - 1)) {
    for (u32 size = 2; size <= kMostRanks; ++size) {
      const auto shared = std::make_unique<Shared>();
      std::vector<std::jthread> threads;
      for (u32 me = 0; me < size; ++me) {
        threads.emplace_back([&, me] {
          Rank rank(*shared, me, size);
          scenarios.at(name)(rank);
        });
      }
    }
  }
  std::puts("exact");
}
