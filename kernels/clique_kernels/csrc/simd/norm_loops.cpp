// Residual and RMSNorm, with the bits of `cuda/norm.cuh`. Compiled once for each instruction set.
#include "cuda/arguments.cuh"
#include "simd/packets.h"

namespace clique {
namespace {

// The last vector of a row is filled with zeros.
template <class T>
Floats read(const u8* row, u64 at, u64 hidden) {
  constexpr u64 kItem = sizeof(typename T::Stored) / kLanes;
  if (at + kLanes <= hidden) return T::widen(load<typename T::Stored>(row + at * kItem));
  typename T::Stored part{};
  std::memcpy(&part, row + at * kItem, (hidden - at) * kItem);
  return T::widen(part);
}

// Returns what it has written.
template <class T>
Floats write(u8* row, u64 at, u64 hidden, Floats values) {
  constexpr u64 kItem = sizeof(typename T::Stored) / kLanes;
  const typename T::Stored stored = T::narrow(values == values ? values : (Floats)(Words{} + kQuietNan));
  if (at + kLanes <= hidden) store(row + at * kItem, stored);
  else std::memcpy(row + at * kItem, &stored, (hidden - at) * kItem);
  return T::widen(stored);
}

Floats add_neighbours(Floats low, Floats high) {
  Words evens;
  for (u32 lane = 0; lane < kLanes; ++lane) evens[lane] = 2 * lane;
  return __builtin_shuffle(low, high, evens) + __builtin_shuffle(low, high, evens + 1);
}

// Adds neighbours, then pairs of pairs, and so on. `levels[l]` holds what is left of 2^l vectors.
class PairwiseSum {
 public:
  void add(Floats values) {
    u32 level = 0;
    for (; count_ >> level & 1; ++level) values = add_neighbours(levels_[level], values);
    levels_[level] = values, ++count_;
  }

  float total() const {
    Floats rest{};
    for (u32 level = 0; count_ >> level; ++level)
      rest = count_ >> level & 1 ? add_neighbours(levels_[level], rest) : add_neighbours(rest, Floats{});
    for (u32 lanes = kLanes; lanes > 1; lanes /= 2) rest = add_neighbours(rest, Floats{});
    return rest[0];
  }

 private:
  Floats levels_[64];
  u64 count_ = 0;
};

template <class T>
void quantise(const u8* row, u64 hidden, u8* values, u8* scale_at) {
  Words largest{};
  for (u64 at = 0; at < hidden; at += kLanes) {
    const Words magnitudes = (Words)read<T>(row, at, hidden) & ~kSign;
    largest = largest < magnitudes ? magnitudes : largest;
  }
  u32 amax = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) amax = amax < largest[lane] ? largest[lane] : amax;
  const float scale = e4m3_scale_of<One>(One::floats(amax));
  store(scale_at, scale);
  for (u64 at = 0; at < hidden; at += kLanes) {
    const auto bytes = __builtin_convertvector(to_e4m3<Many>(read<T>(row, at, hidden) / scale), VectorOf<u8, kLanes>::type);
    if (at + kLanes <= hidden) store(values + at, bytes);
    else std::memcpy(values + at, &bytes, hidden - at);
  }
}

template <class T>
void normalize_as(const NormRows norm) {
  const u64 hidden = norm.hidden, row_bytes = hidden * sizeof(typename T::Stored) / kLanes;
  for (u64 row = 0; row < norm.rows; ++row) {
    const u8* const source = norm.source + row * row_bytes;
    u8 *const residual = norm.residual + row * row_bytes, *const target = norm.target + row * row_bytes;
    PairwiseSum squares;
    for (u64 at = 0; at < hidden; at += kLanes) {
      const Floats sum = write<T>(residual, at, hidden, read<T>(source, at, hidden) + read<T>(residual, at, hidden));
      squares.add(sum * sum);
    }
    const float factor = 1 / __builtin_sqrtf(squares.total() / float(hidden) + norm.eps);
    for (u64 at = 0; at < hidden; at += kLanes)
      write<T>(target, at, hidden, read<T>(residual, at, hidden) * factor * (norm.weight_offset + read<T>(norm.weight, at, hidden)));
    if (norm.values) quantise<T>(target, hidden, norm.values + row * hidden, norm.scales + 4 * row);
  }
}

}  // namespace

namespace CLIQUE_ISA {

void normalize(u8 dtype, const NormRows& norm) {
  ExactArithmetic exact;
  if (dtype == DType::FLOAT32) normalize_as<Plain<float>>(norm);
  else if (dtype == DType::FLOAT16) normalize_as<Float16>(norm);
  else normalize_as<BFloat16>(norm);
}

}  // namespace CLIQUE_ISA
}  // namespace clique
