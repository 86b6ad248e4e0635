// The vector loops that combine arrays.
#pragma once

#include <cstddef>
#include <span>

#include "layout.h"

namespace clique {

// Combines `bytes` bytes of the sources, in their order, and writes the result to every target.
// Any alignment will do, and a target may be exactly one of the sources.
using Loop = void (*)(const u8* const* sources, u32 source_count, u8* const* targets,
                      u32 target_count, size_t bytes);

struct NormRows;

struct InstructionSet {
  const char* name;
  Loop (*find)(u8 dtype, u8 op);  // null if the type does not take the op
  void (*normalize)(u8 dtype, const NormRows& norm);
};

// The instruction sets that this CPU runs, fastest first.
std::span<const InstructionSet> instruction_sets();

}  // namespace clique
