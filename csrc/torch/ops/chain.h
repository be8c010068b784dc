// The layers that one normalization operator runs. talu_cuda/_ops/chain.py has the Python side.
//
//   talu(normalize(input + input_bias) + residual)   or, with kTaluFirst,
//   normalize(talu(input + input_bias)),
//
// followed by 2x2 max-pooling with kPool.
#pragma once

#include "torch/layout.h"

namespace talu::binding {

// The source of the mean and the variance. For kAffine they are 0 and 1.
enum class NormKind { kBatch, kRunning, kGroup, kAffine };

struct Chain {
  enum Flag { kKindMask = 3, kTaluFirst = 4, kPool = 8 };

  // Every operator's schema starts with these.
  static constexpr char kSchema[] =
      "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? alpha, "
      "Tensor? input_bias, float alpha_value, int flags, int group_count";

  const Tensor& input;
  const OptionalTensor &residual, &weight, &bias, &alpha, &input_bias;
  double alpha_value;
  int64_t flags, group_count;

  NormKind kind() const { return NormKind(flags & kKindMask); }
  bool is_talu_first() const { return flags & kTaluFirst; }
  bool has_pool() const { return flags & kPool; }
  bool has_residual() const { return is_defined(residual); }
  // Whether the statistics depend on the input.
  bool is_training() const { return kind() == NormKind::kBatch || kind() == NormKind::kGroup; }

  Chain with_inputs(const Tensor& input, const OptionalTensor& residual) const {
    return {input, residual, weight, bias, alpha, input_bias, alpha_value, flags, group_count};
  }

  // Calls a function that has an operator's signature.
  template <class Function, class... Extra>
  auto call(Function function, const Extra&... extra) const {
    return function(input, residual, weight, bias, alpha, input_bias, alpha_value, flags,
                    group_count, extra...);
  }
};

// Gives a function of a Chain the operator's signature.
template <auto function>
struct ChainOperator;

template <class Result, class... Extra, Result (*function)(const Chain&, Extra...)>
struct ChainOperator<function> {
  static Result call(const Tensor& input, const OptionalTensor& residual,
                     const OptionalTensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& alpha, const OptionalTensor& input_bias,
                     double alpha_value, int64_t flags, int64_t group_count, Extra... extra) {
    return function(
        {input, residual, weight, bias, alpha, input_bias, alpha_value, flags, group_count},
        extra...);
  }
};

// The input in a layout that the chain's kernels address, unless it only needs to be made dense.
inline Tensor to_kernel_layout(const Chain& chain) {
  const Tensor& input = chain.input;
  if (chain.has_pool()) return to_pooling_layout(input);
  return chain.kind() == NormKind::kGroup ? to_sample_major_layout(input) : input;
}

}  // namespace talu::binding
