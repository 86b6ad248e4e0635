// Fills the arguments of the kernels that move data.
#pragma once

#include <span>

#include "cuda/arguments.cuh"
#include "gpu/gpu_plan.h"

namespace clique {

using Axes = std::vector<std::pair<u64, i64>>;  // lengths and strides; the last is a run of bytes

struct Moves : MoveArguments<DeviceComm> {
  explicit Moves(const DeviceComm& comm) { meeting = comm, count = then_meet = serial = 0; }

  u32 used() const { return count ? moves[count - 1].first + moves[count - 1].sources + moves[count - 1].targets : 0; }
  bool has_room(size_t ends) const { return count < MAX_MOVES && used() + ends <= std::size(pointers); }

  void add(std::span<const u64> sources, std::span<const u64> targets, u64 bytes) {
    const u16 first = used();
    u64 all_bits = 0;
    u8** next = pointers + first;
    for (const std::span<const u64> ends : {sources, targets})
      for (const u64 address : ends) *next++ = reinterpret_cast<u8*>(address), all_bits |= address;
    moves[count++] = {bytes, first, u16(sources.size()), u16(targets.size()), all_bits % PACK_BYTES == 0};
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
