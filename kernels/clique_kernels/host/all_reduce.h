#pragma once

#include "loops.h"
#include "steps.h"

namespace clique {

// The client plans these; they are the same on every rank.
struct Tuning {
  size_t one_shot_bytes = kInlineBytes;
  size_t slice_bytes = 0;  // a box holds one slice for each rank
};

// `target` is `source`, or does not overlap it.
void all_reduce(Steps& steps, const Signature& call, Waiter& waiter, const Tuning& tuning,
                Loop loop, const u8* source, u8* target, size_t bytes);

}  // namespace clique
