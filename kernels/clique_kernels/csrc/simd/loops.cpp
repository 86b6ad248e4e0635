// Compiled once for each instruction set, into the namespace CLIQUE_ISA.
#include "simd/loops.h"

#include <type_traits>

#include "simd/simd.h"

namespace clique {
namespace {

template <class V>
using Lane = std::remove_reference_t<decltype(V{}[0])>;
template <class V>
constexpr bool kIsFloat = std::is_floating_point_v<Lane<V>>;

// Where neither is smaller, the union of the bits is right: -0 for two zeros, NaN for any NaN.
template <class V>
V float_min(V a, V b) {
  using Bits = decltype(a < b);
  return a < b ? a : b < a ? b : (V)((Bits)a | (Bits)b);
}

template <u8 op, class V>
V combine(V a, V b) {
  if constexpr (op == Op::SUM || op == Op::AVG) return a + b;
  else if constexpr (op == Op::PROD) return a * b;
  else if constexpr (op == Op::MIN && kIsFloat<V>) return float_min(a, b);
  else if constexpr (op == Op::MAX && kIsFloat<V>) return -float_min(-a, -b);
  else if constexpr (op == Op::MIN) return a < b ? a : b;
  else if constexpr (op == Op::MAX) return a < b ? b : a;
  else if constexpr (op == Op::AND) return a & b;
  else if constexpr (op == Op::OR) return a | b;
  else return a ^ b;
}

// Every NaN becomes the same NaN, since CPUs and GPUs disagree on the payloads that they make.
template <u8 op, class V>
V finish(V total, u32 count) {
  if constexpr (op == Op::AVG) total /= static_cast<Lane<V>>(count);
  if constexpr (kIsFloat<V>) {
    using Bits = decltype(total < total);
    constexpr Lane<Bits> quiet = sizeof(Lane<V>) == 4 ? 0x7fc00000 : 0x7ff8000000000000;
    return total == total ? total : (V)(Bits{} + quiet);
  }
  return total;
}

// Handles `Vectors` vectors at `offset`, each of `width` bytes.
template <class T, u8 op, int Vectors>
[[gnu::always_inline]] inline void pass(const u8* const* sources, u32 source_count,
                                        u8* const* targets, u32 target_count, size_t offset,
                                        size_t width = sizeof(typename T::Stored)) {
  const auto load = [&](u32 source, int vector) {
    typename T::Stored stored{};
    std::memcpy(&stored, sources[source] + offset + vector * width, width);
    return T::widen(stored);
  };
  typename T::Wide totals[Vectors];
  for (int v = 0; v < Vectors; ++v) totals[v] = load(0, v);
  for (u32 source = 1; source < source_count; ++source)
    for (int v = 0; v < Vectors; ++v) totals[v] = combine<op>(totals[v], load(source, v));
  typename T::Stored results[Vectors];
  for (int v = 0; v < Vectors; ++v) results[v] = T::narrow(finish<op>(totals[v], source_count));
  for (u32 target = 0; target < target_count; ++target) {
    u8* const out = targets[target] + offset;
    // Or else the compiler makes this one copy from the stack, whose loads wait for narrower stores.
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) std::memcpy(out + v * width, &results[v], width);
  }
}

// Rounds in 16-bit lanes, so that each step serves both. A NaN here is made of bfloat16 values or
// is quiet, so its high half shows it.
inline Words round_pairs(Words even, Words odd) {
  using Shorts = Vector<i16>;
  const Shorts high = (Shorts)(even >> 16 | (odd & 0xffff0000));
  const Shorts low = (Shorts)((even & 0xffff) | odd << 16);
  const Shorts up = (Vector<u16>)(low | (high & 1)) > 0x8000;
  const Shorts rounded = (Shorts)((Vector<u16>)high - (Vector<u16>)up);
  return (Words)((high & 0x7fff) > 0x7f80 ? Shorts{} + 0x7fc0 : rounded);
}

// bfloat16 in whole vectors. The even and the odd elements are widened where they lie, which
// needs no shuffle.
template <u8 op>
[[gnu::always_inline]] inline void pass_pairs(const u8* const* sources, u32 source_count,
                                              u8* const* targets, u32 target_count, size_t offset) {
  constexpr int kHalves = 4;
  const auto load = [&](u32 source, int half) {
    Words pairs;
    std::memcpy(&pairs, sources[source] + offset + half / 2 * kVectorBytes, kVectorBytes);
    return (Floats)(half % 2 ? pairs & 0xffff0000 : pairs << 16);
  };
  Floats totals[kHalves];
  for (int h = 0; h < kHalves; ++h) totals[h] = load(0, h);
  for (u32 source = 1; source < source_count; ++source)
    for (int h = 0; h < kHalves; ++h) totals[h] = combine<op>(totals[h], load(source, h));
  if constexpr (op == Op::AVG)
    for (Floats& total : totals) total /= static_cast<float>(source_count);
  const Words first = round_pairs((Words)totals[0], (Words)totals[1]);
  const Words second = round_pairs((Words)totals[2], (Words)totals[3]);
  for (u32 target = 0; target < target_count; ++target) {
    std::memcpy(targets[target] + offset, &first, kVectorBytes);
    std::memcpy(targets[target] + offset + kVectorBytes, &second, kVectorBytes);
  }
}

template <class T, u8 op>
void loop(const u8* const* sources, u32 source_count, u8* const* targets, u32 target_count,
          size_t bytes) {
  constexpr size_t width = sizeof(typename T::Stored);
  ExactArithmetic exact;
  size_t done = 0;
  for (; done + 4 * width <= bytes; done += 4 * width) {
    if constexpr (std::is_same_v<T, BFloat16>)
      pass_pairs<op>(sources, source_count, targets, target_count, done);
    else pass<T, op, 4>(sources, source_count, targets, target_count, done);
  }
  for (; done + width <= bytes; done += width)
    pass<T, op, 1>(sources, source_count, targets, target_count, done);
  if (done < bytes) pass<T, op, 1>(sources, source_count, targets, target_count, done, bytes - done);
}

template <class T, u8... ops>
Loop among(u8 op) {
  Loop found = nullptr;
  ((found = op == ops ? loop<T, ops> : found), ...);
  return found;
}

template <class T>
Loop for_float(u8 op) {
  return among<T, Op::SUM, Op::PROD, Op::MIN, Op::MAX, Op::AVG>(op);
}

// Only comparisons care for the sign; unsigned arithmetic wraps.
template <class T>
Loop for_integer(u8 op) {
  if (Loop found = among<Plain<T>, Op::MIN, Op::MAX>(op)) return found;
  if (Loop found = among<Plain<u8>, Op::AND, Op::OR, Op::XOR>(op)) return found;
  return among<Plain<std::make_unsigned_t<T>>, Op::SUM, Op::PROD>(op);
}

Loop for_bool(u8 op) {
  if (op == Op::SUM || op == Op::MAX) op = Op::OR;
  if (op == Op::PROD || op == Op::MIN) op = Op::AND;
  return among<Bool, Op::AND, Op::OR, Op::XOR>(op);
}

}  // namespace

namespace CLIQUE_ISA {

Loop find(u8 dtype, u8 op) {
  switch (dtype) {
    case DType::BOOL: return for_bool(op);
    case DType::INT8: return for_integer<i8>(op);
    case DType::UINT8: return for_integer<u8>(op);
    case DType::INT16: return for_integer<i16>(op);
    case DType::UINT16: return for_integer<u16>(op);
    case DType::INT32: return for_integer<i32>(op);
    case DType::UINT32: return for_integer<u32>(op);
    case DType::INT64: return for_integer<i64>(op);
    case DType::UINT64: return for_integer<u64>(op);
    case DType::FLOAT16: return for_float<Float16>(op);
    case DType::BFLOAT16: return for_float<BFloat16>(op);
    case DType::FLOAT32: return for_float<Plain<float>>(op);
    case DType::FLOAT64: return for_float<Plain<double>>(op);
    case DType::COMPLEX64: return among<Plain<float>, Op::SUM, Op::AVG>(op);
    case DType::COMPLEX128: return among<Plain<double>, Op::SUM, Op::AVG>(op);
    default: return nullptr;
  }
}

}  // namespace CLIQUE_ISA
}  // namespace clique
