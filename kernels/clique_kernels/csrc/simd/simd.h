// How each element type is widened into a vector of accumulators, and rounded back.
// Only the loops include this. Nothing here may have external linkage: the linker could then
// serve one instruction set with the code of another.
#pragma once

#include <cstring>

#include "layout.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace clique {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
using Halves = VectorOf<u16, kVectorBytes / 2>::type;
using Words = Vector<u32>;
using Floats = Vector<float>;

template <class T>
struct Plain {
  using Stored = Vector<T>;
  using Wide = Vector<T>;
  static Wide widen(Stored stored) { return stored; }
  static Stored narrow(Wide wide) { return wide; }
};

struct Bool : Plain<u8> {
  static Wide widen(Stored stored) { return (Wide)(stored != 0) & 1; }
};

struct BFloat16 {
  using Stored = Halves;
  using Wide = Floats;
  static Wide widen(Stored stored) {
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)stored) << 16);
#elif defined(__AVX2__)
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)stored) << 16);
#else
    return (Floats)(__builtin_convertvector(stored, Words) << 16);
#endif
  }
  // In the high 16 bits. A NaN must be the canonical one, or the rounding could carry out of it.
  static Words round(Wide wide) { return (Words)wide + 0x7fff + ((Words)wide >> 16 & 1); }
  static Stored narrow(Wide wide) { return __builtin_convertvector(round(wide) >> 16, Halves); }
};

struct Float16 {
  using Stored = Halves;
  using Wide = Floats;
#if defined(__AVX512F__)
  static Wide widen(Stored stored) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)stored); }
  static Stored narrow(Wide wide) { return (Stored)_mm512_maskz_cvtps_ph(0xffff, wide, 0); }
#elif defined(__F16C__)
  static Wide widen(Stored stored) { return _mm256_cvtph_ps((__m128i)stored); }
  static Stored narrow(Wide wide) { return (Stored)_mm256_cvtps_ph(wide, 0); }
#else
  static Wide widen(Stored stored) {
    const Words half = __builtin_convertvector(stored, Words), magnitude = half & 0x7fff;
    // Scaling moves the exponent's bias from 15 to 127, and normalises subnormals on the way.
    const Words finite = (Words)((Floats)(magnitude << 13) * 0x1p112f);
    const Words special = (Words)(magnitude >= 0x7c00) & 0x7f800000;
    return (Floats)(finite | special | (half & 0x8000) << 16);
  }
  static Stored narrow(Wide wide) {
    const Words bits = (Words)wide, magnitude = bits & 0x7fffffff;
    // The spacing of floats above 0.5 is that of subnormal halves, so the addition rounds.
    const Words tiny = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
    const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words huge = 0x7c00 | ((Words)(magnitude > 0x7f800000) & 0x200);
    const Words half = magnitude < 0x38800000 ? tiny : magnitude < 0x47800000 ? normal : huge;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
  }
#endif
};

// Puts the CPU in IEEE's default mode for a scope. Libraries switch on flushing of subnormals
// for whole threads, and the result must not depend on which rank has done so.
class ExactArithmetic {
 public:
  ExactArithmetic() : saved_(read()) {
    if (saved_ & kInexactModes) write(saved_ & ~kInexactModes);
  }
  ~ExactArithmetic() {
    if (saved_ & kInexactModes) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr u64 kInexactModes = 0xe040;  // MXCSR: FTZ, rounding, DAZ
  static u64 read() { return _mm_getcsr(); }
  static void write(u64 mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr u64 kInexactModes = 0x1c80000;  // FPCR: FZ, rounding, FZ16
  static u64 read() {
    u64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(u64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr u64 kInexactModes = 0;
  static u64 read() { return 0; }
  static void write(u64) {}
#endif
  const u64 saved_;
};

}  // namespace
}  // namespace clique
