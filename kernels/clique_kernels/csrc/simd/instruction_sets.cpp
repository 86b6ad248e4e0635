// Finds the instruction sets whose loops this CPU can run.
#include <vector>

#include "simd/loops.h"

namespace clique {

namespace baseline { Loop find(u8 dtype, u8 op); void normalize(u8 dtype, const NormRows& norm); }
namespace avx2 { Loop find(u8 dtype, u8 op); void normalize(u8 dtype, const NormRows& norm); }
namespace avx512 { Loop find(u8 dtype, u8 op); void normalize(u8 dtype, const NormRows& norm); }

std::span<const InstructionSet> instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      found.push_back({"avx512", avx512::find, avx512::normalize});
    if (__builtin_cpu_supports("avx2"))  // every such CPU has F16C
      found.push_back({"avx2", avx2::find, avx2::normalize});
#endif
    found.push_back({"baseline", baseline::find, baseline::normalize});
    return found;
  }();
  return sets;
}

}  // namespace clique
