// Finds the instruction sets whose loops this CPU can run.
#include <vector>

#include "simd/loops.h"

namespace clique {

namespace baseline { Loop find(u8 dtype, u8 op); }
namespace avx2 { Loop find(u8 dtype, u8 op); }
namespace avx512 { Loop find(u8 dtype, u8 op); }

std::span<const InstructionSet> instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      found.push_back({"avx512", avx512::find});
    if (__builtin_cpu_supports("avx2"))  // every such CPU has F16C
      found.push_back({"avx2", avx2::find});
#endif
    found.push_back({"baseline", baseline::find});
    return found;
  }();
  return sets;
}

}  // namespace clique
