// TaLU of the input, plus a bias or another tensor; and TaLU of a gate, times another tensor.
#pragma once

#include "core/functor.h"

namespace talu {

enum class Addend { kNone, kBias, kTensor };

// What forward and backward share, so that both see the same pre-activation.
template <class Math, Addend addend>
struct Pointwise : Functor {
  using Value = typename Math::Value;
  static constexpr int kNumConstants = 1 + (addend == Addend::kBias ? kBias : kAlpha);
  static constexpr unsigned kOperands =
      addend == Addend::kTensor ? operand_mask(kInput, kOther) : operand_mask(kInput);

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         typename Math::Scalar* constants) {
    constants[kAlpha] = load_channel<Math>(params.alpha, channel, params.alpha_value);
    if constexpr (addend == Addend::kBias)
      constants[kBias] = load_channel<Math>(params.bias, channel);
  }

  static TALU_KERNEL_INLINE Value pre_activation(const Value* constants, const Value* elements) {
    if constexpr (addend == Addend::kBias) return elements[kInput] + constants[kBias];
    if constexpr (addend == Addend::kTensor) return elements[kInput] + elements[kOther];
    return elements[kInput];
  }
};

template <class Math, Addend addend, bool saves_input = false>
struct PointwiseForward : Pointwise<Math, addend> {
  using Base = Pointwise<Math, addend>;
  using Value = typename Math::Value;
  static constexpr unsigned kApplyReads = Base::kOperands;
  static constexpr unsigned kApplyWrites =
      saves_input ? operand_mask(kOutput, kSaved) : operand_mask(kOutput);

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    elements[kOutput] =
        talu_forward<Math>(Base::pre_activation(constants, elements), constants[kAlpha]);
    if constexpr (saves_input) elements[kSaved] = elements[kInput];
  }
};

template <class Math, Addend addend, bool writes_output = false>
struct PointwiseBackward : Pointwise<Math, addend> {
  using Base = Pointwise<Math, addend>;
  using Value = typename Math::Value;
  static constexpr int kNumSums = 1 + (addend == Addend::kBias ? kGradSum : kAlphaSum);
  static constexpr unsigned kReduceReads = Base::kOperands | operand_mask(kGrad);
  static constexpr unsigned kReduceWrites =
      writes_output ? operand_mask(kGradInput, kOutput) : operand_mask(kGradInput);

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    const Value pre = Base::pre_activation(constants, elements);
    elements[kGradInput] =
        talu_backward<Math>(pre, elements[kGrad], constants[kAlpha], sums[kAlphaSum]);
    if constexpr (addend == Addend::kBias) sums[kGradSum] += elements[kGradInput];
    if constexpr (writes_output) elements[kOutput] = talu_forward<Math>(pre, constants[kAlpha]);
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs,
                                          typename Math::Scalar*) {
    if (!write_outputs) return;
    store_grad_alpha<Math>(params, channel, totals);
    if constexpr (addend == Addend::kBias)
      store_channel<Math>(params.grad_bias, channel, totals[kGradSum]);
  }
};

// Both inputs are strided, so that the halves of a packed projection need no copy.
template <class Math>
struct GatedForward : Pointwise<Math, Addend::kNone> {
  using Value = typename Math::Value;
  static constexpr unsigned kStridedOperands = operand_mask(kInput, kOther);
  static constexpr unsigned kApplyReads = kStridedOperands, kApplyWrites = operand_mask(kOutput);

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    elements[kOutput] = talu_forward<Math>(elements[kInput], constants[kAlpha]) * elements[kOther];
  }
};

template <class Math>
struct GatedBackward : PointwiseBackward<Math, Addend::kNone> {
  using Value = typename Math::Value;
  static constexpr unsigned kStridedOperands = operand_mask(kInput, kOther);
  static constexpr unsigned kReduceReads = kStridedOperands | operand_mask(kGrad);
  static constexpr unsigned kReduceWrites = operand_mask(kGradInput, kGradOther);

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    const Value grad = elements[kGrad];
    const TaluTerms<Math> talu(elements[kInput], constants[kAlpha]);
    elements[kGradInput] = talu.backward(grad * elements[kOther], sums[kAlphaSum]);
    elements[kGradOther] = grad * talu.output();
  }
};

}  // namespace talu
