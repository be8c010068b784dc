// Finds the constants that a pass reads, so that a tile loads no others. The pass runs on sets of
// constants in place of numbers, which the compiler folds to the result.
#pragma once

#include "core/functor.h"

namespace talu::cpu::TALU_ISA {

template <class T>
struct DependencyMath {
  using Storage = T;
  using Scalar = OpMathType<T>;

  // Has bit k if it depends on constant k.
  struct Value {
    unsigned mask = 0;

    Value operator+(Value other) const { return {mask | other.mask}; }
    Value operator-(Value other) const { return *this + other; }
    Value operator*(Value other) const { return *this + other; }
    void operator+=(Value other) { mask |= other.mask; }
  };

  struct TanhAndSech {
    Value tanh, sech;
  };

  static Value fma(Value a, Value b, Value c) { return a + b + c; }
  static Value if_positive(Value x, Value a, Value b) { return x + a + b; }
  static Value if_equal(Value x, Value y, Value a, Value b) { return x + y + a + b; }
  static Value if_new_max(Value x, Value max, Value a, Value b) { return x + max + a + b; }
  static Value constant(double) { return {}; }
  static Value tanh(Value x) { return x; }
  static TanhAndSech tanh_and_sech(Value x) { return {x, x}; }
  static Value round_to_storage(Value x) { return x; }
};

// `Pass` is instantiated on DependencyMath, whose Value is `Value`.
template <class Pass, class Value>
TALU_INLINE unsigned find_used_constants() {
  Value constants[kMaxConstants], elements[kNumOperands], sums[kMaxAccumulators], used;
  for (int k = 0; k < kMaxConstants; ++k) constants[k] = {1u << k};
  Pass::map(constants, elements, sums);
  for (const Value element : elements) used += element;
  for (const Value sum : sums) used += sum;
  return used.mask;
}

}  // namespace talu::cpu::TALU_ISA
