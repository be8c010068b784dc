// Loads and stores of a pair of vectors, converting from and to each dtype.
#pragma once

#include "cpu/simd.h"

namespace talu::cpu::TALU_ISA {

using HalfBits = uint16_t __attribute__((vector_size(TALU_VECTOR_BYTES / 2)));

template <class T>
inline constexpr int kVectorLanes = TALU_VECTOR_BYTES / sizeof(OpMathType<T>);

#if defined(TALU_X86)
using NarrowBits = long long __attribute__((vector_size(TALU_VECTOR_BYTES / 2)));
TALU_INLINE Floats from_float16(HalfBits h) { return TALU_X86(cvtph_ps)(NarrowBits(h)); }
TALU_INLINE HalfBits to_float16(Floats x) {
  return HalfBits(TALU_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
TALU_INLINE Floats from_float16(HalfBits h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
TALU_INLINE HalfBits to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
#else
TALU_INLINE Floats from_float16(HalfBits h) {
  const FloatBits bits = __builtin_convertvector(h, FloatBits);
  const FloatBits sign = (bits & 0x8000) << 16, magnitude = (bits & 0x7fff) << 13;
  // The product rebiases the exponent, and normalizes a denormal.
  const FloatBits finite = FloatBits(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | sign);
}

TALU_INLINE HalfBits to_float16(Floats x) {
  const FloatBits magnitude = FloatBits(x) & 0x7fffffff;
  const FloatBits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The ulp of 0.5f is that of a float16 denormal.
  const FloatBits denormal = FloatBits(Floats(magnitude) + 0.5f) - FloatBits(broadcast(0.5f));
  FloatBits bits = Floats(magnitude) < 0x1p-14f ? denormal : normal;
  bits = Floats(magnitude) >= 0x1p16f ? FloatBits{} + 0x7c00 : bits;
  bits = x != x ? FloatBits{} + 0x7e00 : bits;
  return __builtin_convertvector(bits | ((FloatBits(x) >> 16) & 0x8000), HalfBits);
}
#endif

// Rounding to bfloat16 has no test for NaN, which is safe if a NaN's low 16 bits are 0. That holds
// for bfloat16 operands and for NaNs that arithmetic generates. Other values go through this first.
TALU_INLINE float canonicalize_nan(float x) { return x == x ? x : __builtin_nanf(""); }

// To nearest, ties to even.
TALU_INLINE Floats round_to_bfloat16(Floats x) {
  const FloatBits bits = FloatBits(x);
  return Floats((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

TALU_INLINE Doubles load_vector(const double* source) { return load_as<Doubles>(source); }
TALU_INLINE Floats load_vector(const float* source) { return load_as<Floats>(source); }
TALU_INLINE Floats load_vector(const Float16* source) {
  return from_float16(load_as<HalfBits>(source));
}
TALU_INLINE Floats load_vector(const BFloat16* source) {
#if TALU_VECTOR_BYTES == 32
  // One shuffle in place of an extension and a shift. A byte index of 0x80 selects 0.
  const FloatBits indices = FloatBits{0, 2, 4, 6, 8, 10, 12, 14} * 0x01010000 + 0x01008080;
  const __m256i copies = _mm256_broadcastsi128_si256(load_as<__m128i>(source));
  return Floats(_mm256_shuffle_epi8(copies, __m256i(indices)));
#elif TALU_VECTOR_BYTES == 64
  return Floats(FloatBits(_mm512_cvtepu16_epi32(load_as<__m256i>(source))) << 16);
#else
  return Floats(__builtin_convertvector(load_as<HalfBits>(source), FloatBits) << 16);
#endif
}

TALU_INLINE void store_vector(double* target, Doubles x) { store_as(target, x); }
TALU_INLINE void store_vector(float* target, Floats x) { store_as(target, x); }
TALU_INLINE void store_vector(Float16* target, Floats x) { store_as(target, to_float16(x)); }
TALU_INLINE void store_vector(BFloat16* target, Floats x) {
  store_as(target, __builtin_convertvector(FloatBits(round_to_bfloat16(x)) >> 16, HalfBits));
}

template <class T>
TALU_INLINE auto load(const T* source) {
  return Pair<decltype(load_vector(source))>{load_vector(source),
                                             load_vector(source + kVectorLanes<T>)};
}

template <class T, class Vector>
TALU_INLINE void store(T* target, Pair<Vector> x) {
  store_vector(target, x.low);
  store_vector(target + kVectorLanes<T>, x.high);
}

#if TALU_VECTOR_BYTES == 32
// Rounds half up, then clears the last bit of a tie, for both vectors at once in 16-bit lanes.
TALU_INLINE void store(BFloat16* target, Pair<Floats> x) {
  const __m256i split_halves =
      _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15, 0, 1, 4, 5, 8, 9, 12,
                       13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i low = _mm256_shuffle_epi8(__m256i(FloatBits(x.low) + 0x8000), split_halves);
  const __m256i high = _mm256_shuffle_epi8(__m256i(FloatBits(x.high) + 0x8000), split_halves);
  // 0xfffe where the discarded half is 0, and 0xffff elsewhere.
  const __m256i mask = _mm256_adds_epu16(_mm256_unpacklo_epi64(low, high), _mm256_set1_epi16(-2));
  const __m256i rounded = _mm256_unpackhi_epi64(low, high) & mask;
  store_as(target, _mm256_permute4x64_epi64(rounded, _MM_SHUFFLE(3, 1, 2, 0)));
}
#endif

}  // namespace talu::cpu::TALU_ISA
