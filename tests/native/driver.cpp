// The host protocol without Python, for ThreadSanitizer and for other CPUs: threads are the ranks.
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "collectives.h"

namespace clique::baseline {
Loop find(u8 dtype, u8 op);
}

using namespace clique;

namespace {

constexpr u32 kRanks = 3, kRounds = 120;
constexpr Tuning kTuning{4096, 2048};
constexpr size_t kBoxBytes = kRanks * kTuning.slice_bytes;
constexpr size_t kCounts[] = {0, 1, 500, 501, 1024, 1025, 1536, 1537, 5000};

struct Shared {
  Header header;
  RankBlock ranks[kRanks];
  u8 arena[2 * kRanks * kBoxBytes];
} shared;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::_Exit(1);
}

float value(u32 rank, size_t index, u32 round) { return (rank + 0.1f) / (index + round + 1); }

void reduce(Steps& steps, u32 round, size_t count) {
  std::vector<float> x(count + 1);
  for (size_t i = 0; i < count; ++i) x[i] = value(steps.block.rank, i, round);
  Signature call{};
  call.call = round;
  call.count = count;
  Waiter waiter;
  u8* const bytes = reinterpret_cast<u8*>(x.data());
  const Loop sum = baseline::find(DType::FLOAT32, Op::SUM);
  all_reduce({steps, call, waiter, kTuning, sum, bytes, bytes}, count * sizeof(float));
  for (size_t i = 0; i < count; ++i)
    require(x[i] == value(0, i, round) + value(1, i, round) + value(2, i, round), "a sum");
}

void run_rank(u32 rank) {
  Block block(&shared, rank, kRanks);
  store_release(block.me.timeout_ns, 60'000'000'000);
  Steps steps(block, (1ull << 32) - 50);
  steps.use_arena(shared.arena, kBoxBytes);
  block.spins = 16 * rank;
  for (u32 round = 0; round < kRounds; ++round) {
    if (round % 7 == rank) usleep(1000);  // long enough for the others to fall asleep
    reduce(steps, round, kCounts[round % std::size(kCounts)]);
  }
  // All ranks race to report a mismatch, and must read one whole report.
  try {
    reduce(steps, kRounds, 10 + rank);
    require(false, "a mismatch went unnoticed");
  } catch (const Halted&) {
    const Report& report = *block.verdict();
    require(report.kind == Failure::MISMATCH && report.mine.count == 10 + report.reporter &&
                report.theirs.count == 10u + std::countr_zero(report.ranks),
            "the report");
  }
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

}  // namespace

int main() {
  check_halves();
  std::vector<std::jthread> ranks;
  for (u32 rank = 0; rank < kRanks; ++rank) ranks.emplace_back(run_rank, rank);
  ranks.clear();
  std::puts("exact");
}
