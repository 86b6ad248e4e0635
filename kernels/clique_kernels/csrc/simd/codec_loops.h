// The vector loops of LogFMT-10 and E4M3. Arrays may have any alignment.
#pragma once

#include <cstddef>
#include <string_view>

#include "layout.h"

namespace clique {

// One of the things that `mix` adds up: a message, or without a codec, plain bfloat16.
struct Term {
  const u8* start;
  float weight;
  const u8* cursor = nullptr;  // for `mix` to use
};

struct Mixture {
  Term* terms;
  u32 count;
  float start = -0.0f;  // of the sum: this one changes no term, not even a zero
  float divisor = 1;
};

// `codec` is as in a signature, and `count` is a number of values.
struct CodecLoops {
  // Returns the message's length. `wire` needs room for every group's being raw.
  size_t (*encode)(const u8* values, size_t count, u32 codec, u8* wire);
  // The length that a message's metadata gives it.
  size_t (*measure)(const u8* wire, size_t count, u32 codec);
  void (*decode)(const u8* wire, size_t count, u32 codec, u8* floats);
  // Adds the weighted terms in order in float32, and rounds once to bfloat16.
  void (*mix)(const Mixture& mixture, size_t count, u32 codec, u8* values);
  void (*to_e4m3)(const u8* values, size_t groups, u8* bytes, u8* scales);
};

// Those of the named instruction set, or by default of the fastest. Null if the CPU lacks it.
const CodecLoops* codec_loops(std::string_view instruction_set = {});

}  // namespace clique
