// Vectors of the width that the including file chose, and pairs of them.
//
// These are the compiler's vector types, not at::vec. That library selects its instruction set by
// macros and flags for a whole translation unit, so one extension cannot hold three without
// per-file flags. Its headers would also multiply the compile time, and tie these kernels to torch.
#pragma once

#include "cpu/backend.h"

namespace talu::cpu::TALU_ISA {

using Floats = float __attribute__((vector_size(TALU_VECTOR_BYTES)));
using Doubles = double __attribute__((vector_size(TALU_VECTOR_BYTES)));
using FloatBits = uint32_t __attribute__((vector_size(TALU_VECTOR_BYTES)));
using DoubleBits = uint64_t __attribute__((vector_size(TALU_VECTOR_BYTES)));

TALU_INLINE constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
TALU_INLINE constexpr int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }

template <class Vector>
TALU_INLINE Vector load_as(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
TALU_INLINE void store_as(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

// x - 0 is x for every x, whereas x + 0 would lose the sign of -0.
TALU_INLINE Floats broadcast(float x) { return x - Floats{}; }
TALU_INLINE Doubles broadcast(double x) { return x - Doubles{}; }

#if TALU_VECTOR_BYTES == 64
#define TALU_X86(name) _mm512_##name
#elif TALU_VECTOR_BYTES == 32
#define TALU_X86(name) _mm256_##name
#endif

#if defined(TALU_X86)
inline constexpr bool kHasFma = true;
TALU_INLINE Floats fma(Floats a, Floats b, Floats c) { return TALU_X86(fmadd_ps)(a, b, c); }
TALU_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return TALU_X86(fmadd_pd)(a, b, c); }
#elif defined(__aarch64__)
inline constexpr bool kHasFma = true;
TALU_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TALU_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
inline constexpr bool kHasFma = false;
TALU_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
TALU_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

// Keeps a NaN in `x`.
#if defined(TALU_X86)
TALU_INLINE Floats clamp_min(Floats x, Floats limit) { return TALU_X86(max_ps)(limit, x); }
TALU_INLINE Doubles clamp_min(Doubles x, Doubles limit) { return TALU_X86(max_pd)(limit, x); }
#elif defined(__aarch64__)
TALU_INLINE Floats clamp_min(Floats x, Floats limit) { return vmaxq_f32(limit, x); }
TALU_INLINE Doubles clamp_min(Doubles x, Doubles limit) { return vmaxq_f64(limit, x); }
#else
TALU_INLINE Floats clamp_min(Floats x, Floats limit) { return limit > x ? limit : x; }
TALU_INLINE Doubles clamp_min(Doubles x, Doubles limit) { return limit > x ? limit : x; }
#endif

// The power of two whose biased exponent is in the low bits of `x`.
TALU_INLINE Floats shift_to_exponent(Floats x) { return Floats(FloatBits(x) << 23); }
TALU_INLINE Doubles shift_to_exponent(Doubles x) { return Doubles(DoubleBits(x) << 52); }

// Two vectors that take each operation together. TaLU is one long dependency chain, so a single
// vector would fill the processor's scheduler with instructions that cannot issue yet.
template <class Vector>
struct Pair {
  Vector low, high;

  // Copies are member by member: GCC takes a trivial copy through memory, in 16-byte pieces.
  Pair() = default;
  TALU_INLINE Pair(Vector low, Vector high) : low(low), high(high) {}
  TALU_INLINE Pair(const Pair& other) : low(other.low), high(other.high) {}
  TALU_INLINE void operator=(const Pair& other) { low = other.low, high = other.high; }

  TALU_INLINE Pair operator-() const { return {-low, -high}; }
  TALU_INLINE Pair operator+(Pair other) const { return {low + other.low, high + other.high}; }
  TALU_INLINE Pair operator-(Pair other) const { return {low - other.low, high - other.high}; }
  TALU_INLINE Pair operator*(Pair other) const { return {low * other.low, high * other.high}; }
  TALU_INLINE Pair operator/(Pair other) const { return {low / other.low, high / other.high}; }
  TALU_INLINE void operator+=(Pair other) { *this = *this + other; }
};

}  // namespace talu::cpu::TALU_ISA
