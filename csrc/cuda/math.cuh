// The Math of core/formula.h, on one thread's scalars. A 16-bit kernel has about
// 40 instructions per element before it is compute-bound, too few for tanhf and expf.
#pragma once

#include <cmath>
#include <cstring>

#include "cuda/platform.cuh"

namespace talu::cuda {

template <class T>
struct Math {
  using Storage = T;
  using Scalar = OpMathType<T>;
  using Value = Scalar;
  static constexpr Dtype kDtype = kDtypeFor<T>;

  struct TanhAndSech {
    Value tanh, sech;
  };

  static TALU_KERNEL_INLINE Value fma(Value a, Value b, Value c) { return std::fma(a, b, c); }
  static TALU_KERNEL_INLINE Value if_positive(Value x, Value a, Value b) { return x > 0 ? a : b; }
  static TALU_KERNEL_INLINE Value if_equal(Value x, Value y, Value a, Value b) {
    return x == y ? a : b;
  }
  static TALU_KERNEL_INLINE Value if_new_max(Value x, Value max, Value a, Value b) {
    return (x > max) | (x != x) ? a : b;
  }
  static TALU_KERNEL_INLINE Value constant(Scalar x) { return x; }
  static TALU_KERNEL_INLINE Scalar first_lane(Value x) { return x; }
  static TALU_KERNEL_INLINE double rsqrt(double x) { return reciprocal_sqrt(x); }

  static TALU_KERNEL_INLINE Value tanh(Value x) {
    if constexpr (kDtype == Dtype::kFloat64) {
      return std::tanh(x);
    } else if constexpr (kDtype == Dtype::kBFloat16) {
      return approximate_tanh(x);
    } else {
      const float exp = approximate_exp2(x * (2 * kLog2E));
      const float exp_form = fma(exp + exp, approximate_reciprocal(exp + 1), -1);
      if constexpr (kDtype == Dtype::kFloat16) {
        return x > -0.0625f ? x * fma(x * x, -1.f / 3, 1) : exp_form;
      } else {
        // A minimax fit on [-1, 0], with a relative error of 5e-9.
        const float rest = horner(x * x, -0.333332956f, 0.133323446f, -0.0538797975f, 0.0214866437f,
                                  -0.00794608425f, 0.00230134674f, -0.000358446472f);
        return x > -1 ? std::copysign(fma(x * (x * x), rest, x), x) : exp_form;
      }
    }
  }

  static TALU_KERNEL_INLINE TanhAndSech tanh_and_sech(Value x) {
    if constexpr (kDtype == Dtype::kFloat64) {
      const double exp = std::exp(x), expm1 = std::expm1(x), reciprocal = 1 / fma(exp, exp, 1);
      return {fma(expm1, exp, expm1) * reciprocal, (exp + exp) * reciprocal};
    } else {
      const float exp = approximate_exp2(x * kLog2E);
      const float sech = (exp + exp) * approximate_reciprocal(fma(exp, exp, 1));
      // A minimax fit on [-0.4, 0], with a relative error of 1.2e-7.
      const float polynomial = x * horner(x * x, 1.f, -0.33331883f, 0.132776231f, -0.0477939248f);
      return {x > -0.4f ? polynomial : fma(sech, exp, -1), sech};
    }
  }

  template <class Half>
  static TALU_KERNEL_INLINE float to_float(Half half) {
    float low, high;
    unpack_pair(Half{}, half.bits, low, high);
    return low;
  }

  template <class Half>
  static TALU_KERNEL_INLINE void from_float(float x, Half& half) {
    half.bits = uint16_t(pack_pair(Half{}, x, 0));
  }

  static TALU_KERNEL_INLINE Value round_to_storage(Value x) {
    if constexpr (kDtype == Dtype::kBFloat16) {
      const uint32_t word = pack_pair(T{}, 0, x);
      memcpy(&x, &word, sizeof x);
    } else if constexpr (kDtype == Dtype::kFloat16) {
      float zero;
      unpack_pair(T{}, pack_pair(T{}, 0, x), zero, x);
    }
    return x;
  }

 private:
  static constexpr float kLog2E = 1.44269504f;

  // first + u * (second + u * ...)
  template <class... Rest>
  static TALU_KERNEL_INLINE Value horner(Value u, float first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return first;
    } else {
      return fma(horner(u, rest...), u, first);
    }
  }
};

}  // namespace talu::cuda
