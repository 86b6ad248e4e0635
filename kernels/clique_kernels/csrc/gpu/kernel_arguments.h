// Fills the arguments of the kernels that move data.
#pragma once

#include <span>

#include "cuda/arguments.cuh"
#include "gpu/gpu_plan.h"

namespace clique {

using Axes = std::vector<std::pair<u64, i64>>;  // lengths and strides; the last is a run of bytes

// Only the parts of the table that are in use are ever filled in.
struct Moves : MoveArguments<DeviceComm> {
  explicit Moves(const DeviceComm& of) {
    comm = of, answers = nullptr, work = {};
    serial = bytes = at_gates = is_met = spins = 0;
  }
};

// Copies bytes `start` onward of an array to or from contiguous memory.
struct StridedCopy : Strided {
  StridedCopy(u64 address, const Axes& given, u64 first, u64 bytes, u64 contiguous, bool unpacks) {
    const auto outer = std::span(given).first(given.size() - 1);
    u64 bits = PACK_BYTES | address | contiguous | first | bytes | (outer.empty() ? 0 : given.back().first);
    for (const auto& [length, stride] : outer) bits |= stride;
    unit = bits & -bits, unpack = unpacks;
    array = reinterpret_cast<u8*>(address), packed = reinterpret_cast<u8*>(contiguous);
    start = first / unit, count = bytes / unit, axis_count = given.size();
    axes[0] = {given.back().first / unit, unit};
    for (size_t axis = 1; axis < axis_count; ++axis) axes[axis] = {given.rbegin()[axis].first, given.rbegin()[axis].second};
  }

  u32 blocks() const { return std::min<u64>(divide_up(count, THREADS), 2048); }
};

}  // namespace clique
