// TaLU and its gradients, for a CUDA scalar or a CPU vector alike.
//
// `Math` supplies the device's arithmetic on its types Scalar and Value:
//   tanh(x)                    tanh(x) for x <= 0, to the accuracy of the output
//   tanh_and_sech(x)           both for x <= 0, to the accuracy of the gradients; in place of
//                              sech it may give two factors of sech², the first at most 1
//   if_positive(x, a, b)       x > 0 ? a : b
//   if_equal(x, y, a, b)       x == y ? a : b
//   if_new_max(x, max, a, b)   x > max || isnan(x) ? a : b
//   round_to_storage(x)        x after a store and a load
//   constant(x), first_lane(x) from Scalar to Value, and back
// and fma. The first two propagate NaN, and may return anything for x > 0.
#pragma once

#include "core/kernel_params.h"

namespace talu {

template <class Math, class Value>
TALU_KERNEL_INLINE Value talu_forward(Value x, Value alpha) {
  return Math::if_positive(x, x, alpha * Math::tanh(x));
}

// TaLU at one point, for a backward pass.
template <class Math, class Value = typename Math::Value>
struct TaluTerms {
  Value x, alpha;
  typename Math::TanhAndSech terms;

  TALU_KERNEL_INLINE TaluTerms(Value x, Value alpha)
      : x(x), alpha(alpha), terms(Math::tanh_and_sech(x)) {}

  // To the accuracy of the gradients: it may differ from talu_forward in the last bits.
  TALU_KERNEL_INLINE Value output() const { return Math::if_positive(x, x, alpha * terms.tanh); }

  // Returns the gradient of x, and adds this element's term to grad_alpha.
  TALU_KERNEL_INLINE Value backward(Value grad, Value& grad_alpha) const {
    // A select, since a product with 0 would let in a non-finite gradient from x > 0.
    grad_alpha = Math::if_positive(x, grad_alpha, Math::fma(grad, terms.tanh, grad_alpha));
    // sech² alone would underflow where the product with a large gradient does not.
    if constexpr (requires { terms.sech; }) {
      return Math::if_positive(x, grad, (grad * terms.sech) * (alpha * terms.sech));
    } else {
      const Value* factors = terms.sech_squared_factors;
      return Math::if_positive(x, grad, grad * factors[0] * factors[1] * alpha);
    }
  }
};

template <class Math, class Value>
TALU_KERNEL_INLINE Value talu_backward(Value x, Value grad, Value alpha, Value& grad_alpha) {
  return TaluTerms<Math>(x, alpha).backward(grad, grad_alpha);
}

}  // namespace talu
