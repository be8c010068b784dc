// The arithmetic that core/formula.h requires, on a block: one pair of vectors.
//
// With x = k ln(2) / 2 + r and a = r + r coth(r), exp(2x) = 2^k a / (a - 2r). Hence
//
//   tanh(x) = n / d        n = (2^k - 1) a / 2 + r
//   1 + tanh(x) = e / d    e = 2^k a,  d = e - n
//
// Neither cancels for x <= 0, nor does sech²(x) = (1 + tanh(x)) (1 - tanh(x)). Since r coth(r) is
// even and converges fast, float needs two coefficients where a polynomial for exp needs five.
#pragma once

#include "cpu/storage.h"

namespace talu::cpu::TALU_ISA {

template <class T>
struct Math {
  using Storage = T;
  using Scalar = OpMathType<T>;
  static constexpr Dtype kDtype = kDtypeFor<T>;
  static constexpr bool kDouble = kDtype == Dtype::kFloat64;
  using Value = Pair<std::conditional_t<kDouble, Doubles, Floats>>;
  static constexpr int kBlockSize = sizeof(Value) / sizeof(Scalar);

  struct TanhAndSech {
    Value tanh, sech_squared_factors[2];
  };

  static TALU_INLINE Value fma(Value a, Value b, Value c) {
    return {TALU_ISA::fma(a.low, b.low, c.low), TALU_ISA::fma(a.high, b.high, c.high)};
  }
  static TALU_INLINE Value if_positive(Value x, Value a, Value b) {
    return {x.low > 0 ? a.low : b.low, x.high > 0 ? a.high : b.high};
  }
  static TALU_INLINE Value if_equal(Value x, Value y, Value a, Value b) {
    return {x.low == y.low ? a.low : b.low, x.high == y.high ? a.high : b.high};
  }
  static TALU_INLINE Value if_new_max(Value x, Value max, Value a, Value b) {
    return {((x.low > max.low) | (x.low != x.low)) ? a.low : b.low,
            ((x.high > max.high) | (x.high != x.high)) ? a.high : b.high};
  }
  static TALU_INLINE Value constant(double x) {
    return {broadcast(Scalar(x)), broadcast(Scalar(x))};
  }
  static TALU_INLINE Scalar first_lane(Value x) { return x.low[0]; }
  static TALU_INLINE double rsqrt(double x) { return 1 / __builtin_sqrt(x); }

  static TALU_INLINE Value tanh(Value x) {
    if constexpr (sizeof(T) == 2) return rational_tanh(x);
    const auto [half_scale, r, a_minus_1] = reduce_range<1, -1>(x);
    const Value a = a_minus_1 + constant(1), half = constant(0.5);
    return fma(-(half - half_scale), a, r) / fma(half + half_scale, a, -r);
  }

  static TALU_INLINE TanhAndSech tanh_and_sech(Value x) {
    const Value one = constant(1), half = constant(0.5);
    if constexpr (kDtype == Dtype::kBFloat16) {
      // A bfloat16 gradient is accurate even where 2^k underflows, so each factor takes its root.
      const auto [root, r, a_minus_1] = reduce_range<2, 0>(x);
      const Value half_a = fma(a_minus_1, half, half), twice_root = root + root;
      const Value n = fma(-fma(-root, root, one), half_a, r), factor = root * half_a;
      const auto [tanh, first] = divide_both(n, factor, fma(twice_root, factor, -n));
      return {tanh, {first, fma(-tanh, twice_root, twice_root)}};
    } else {
      const auto [half_scale, r, a_minus_1] = reduce_range<1, -1>(x);
      const Value a = a_minus_1 + one;
      const Value n = fma(-(half - half_scale), a, r), e = (half_scale + half_scale) * a;
      const auto [tanh, first] = divide_both(n, e, e - n);
      return {tanh, {first, one - tanh}};
    }
  }

  static TALU_INLINE float to_float(Float16 x) { return from_float16(HalfBits{x.bits})[0]; }
  static TALU_INLINE float to_float(BFloat16 x) {
    return __builtin_bit_cast(float, uint32_t(x.bits) << 16);
  }

  template <class Half>
  static TALU_INLINE void from_float(float x, Half& half) {
    Half lanes[kVectorLanes<Half>];
    store_vector(lanes, broadcast(canonicalize_nan(x)));
    half = lanes[0];
  }

  static TALU_INLINE Value round_to_storage(Value x) {
    if constexpr (kDtype == Dtype::kBFloat16) {
      return {round_to_bfloat16(x.low), round_to_bfloat16(x.high)};
    } else if constexpr (kDtype == Dtype::kFloat16) {
      return {from_float16(to_float16(x.low)), from_float16(to_float16(x.high))};
    } else {
      return x;
    }
  }

 private:
  struct Reduced {
    Value scale, r, a_minus_1;
  };

  static TALU_INLINE Value clamp_min(Value x, double limit) {
    const auto limits = broadcast(Scalar(limit));
    return {TALU_ISA::clamp_min(x.low, limits), TALU_ISA::clamp_min(x.high, limits)};
  }

  // first + u * (second + u * ...)
  template <class... Rest>
  static TALU_INLINE Value evaluate_polynomial(Value u, double first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return constant(first);
    } else {
      return fma(evaluate_polynomial(u, rest...), u, constant(first));
    }
  }

  static TALU_INLINE Pair<Value> divide_both(Value first, Value second, Value divisor) {
    // Only with AVX2 is the divider fast enough that a second division beats two products.
    if constexpr (TALU_VECTOR_BYTES == 32) return {first / divisor, second / divisor};
    const Value reciprocal = constant(1) / divisor;
    return {first * reciprocal, second * reciprocal};
  }

  // Enough for a 16-bit output: a minimax fit on [-6, 0], with a relative error of 8e-6.
  static TALU_INLINE Value rational_tanh(Value x) {
    const Value u = clamp_min(x, -6), square = u * u;
    return u * evaluate_polynomial(square, 1, 0.114983439, 0.00152282682) /
           evaluate_polynomial(square, 1, 0.448282474, 0.0176644112, 5.67458985e-5);
  }

  // Takes k = step * j for the nearest integer j. The scale is 2^(j + exponent_offset), or 0 where
  // that is not a normal number.
  template <int step, int exponent_offset>
  static TALU_INLINE Reduced reduce_range(Value x) {
    constexpr double kPeriod = step * 0.34657359027997264;
    constexpr int kExponentBias = (kDouble ? 1023 : 127) + exponent_offset;
    const Value u = clamp_min(x, -kExponentBias * kPeriod);
    // The sum rounds j to an integer and leaves it, biased, in the low bits.
    const Value rounder = constant((kDouble ? 0x1.8p52 : 0x1.8p23) + kExponentBias);
    const Value biased = fma(u, constant(1 / kPeriod), rounder), j = biased - rounder;
    const Value scale = {shift_to_exponent(biased.low), shift_to_exponent(biased.high)};

    // The period in two parts, the first so short that its product with j is exact.
    constexpr double kHigh = step * (kDouble ? 0x1.62e42feep-2 : 0x1.62e4p-2);
    constexpr double kLow = step * (kDouble ? 9.541074646352939e-11 : 7.143034101547086e-7);
    const Value r = kDouble || !kHasFma ? fma(j, constant(-kLow), fma(j, constant(-kHigh), u))
                                        : fma(j, constant(-kPeriod), u);

    // (r coth(r) - 1) / r²: a Taylor series, or a minimax fit within 2.3e-9 or 1.4e-7.
    const Value square = r * r;
    const Value series = kDouble ? evaluate_polynomial(square, 1. / 3, -1. / 45, 2. / 945,
                                                       -1. / 4725, 2. / 93555, -1382. / 638512875)
                         : step == 1 ? evaluate_polynomial(square, 0.333332512, -0.0221338608)
                                     : evaluate_polynomial(square, 0.333320374, -0.0218724249);
    return {scale, r, fma(square, series, r)};
  }
};

}  // namespace talu::cpu::TALU_ISA
