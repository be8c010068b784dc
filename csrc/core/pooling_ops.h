// 2x2 max-pooling with stride 2 after a BatchNorm op of either order. The geometry is the output's,
// and an element is a window. Backward finds the maximum again, so no indices are stored.
//
// The statistics come from an earlier call on the whole input. A last odd row or column belongs to
// no window, but has a gradient through the statistics. For that case the first backward pass can
// scatter its gradient to kGradInput, and the op without pooling then completes it in place.
#pragma once

#include "core/batch_norm_ops.h"

namespace talu {

// The element of a window that max_pool2d selects: the first maximum, or the last NaN.
template <class Math, class Layer, class Value = typename Math::Value>
struct Argmax {
  Value norm_input, index{};

  TALU_KERNEL_INLINE Argmax(const Value* constants, const Value* elements)
      : norm_input(Layer::norm_input(constants, elements)) {
    // The separate ops compare rounded outputs, among which there are more ties.
    Value max = Math::round_to_storage(Layer::output(constants, elements));
    TALU_UNROLL
    for (int i = 1; i < kWindowSize; ++i) {
      const Value output = Math::round_to_storage(Layer::output(constants, elements + i));
      norm_input =
          Math::if_new_max(output, max, Layer::norm_input(constants, elements + i), norm_input);
      index = Math::if_new_max(output, max, Math::constant(i), index);
      max = Math::if_new_max(output, max, output, max);
    }
  }

  TALU_KERNEL_INLINE Value scatter(int i, Value grad, Value otherwise = Value{}) const {
    return Math::if_equal(index, Math::constant(i), grad, otherwise);
  }
};

static_assert(kInput == 0, "`elements + i` must make a window's element i the input");

template <class Math, class Layer>
struct PoolForward : Layer {
  using Value = typename Math::Value;
  static constexpr unsigned kStridedOperands = window_mask(kInput);
  static constexpr unsigned kApplyReads = kStridedOperands, kApplyWrites = operand_mask(kOutput);

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    Value max = Layer::output(constants, elements);
    TALU_UNROLL
    for (int i = 1; i < kWindowSize; ++i) {
      const Value output = Layer::output(constants, elements + i);
      max = Math::if_new_max(output, max, output, max);
    }
    elements[kOutput] = max;
  }
};

inline constexpr unsigned kPoolBackwardReads = window_mask(kInput) | operand_mask(kGrad);

// Without `params.training` the first pass scatters the input's gradient, and is the only pass.
// With it, the first pass scatters the pre-activation's gradient, or the second pass runs.
template <class Math>
struct NormTaluPoolBackward : NormTaluBackward<Math, false, GradPre::kRecomputed> {
  using Base = NormTaluBackward<Math, false, GradPre::kRecomputed>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr unsigned kStridedOperands = kWindowOperands;
  static constexpr unsigned kReduceReads = kPoolBackwardReads, kApplyReads = kPoolBackwardReads;
  static constexpr unsigned kReduceWrites = window_mask(kGradInput), kApplyWrites = kReduceWrites;
  static constexpr unsigned kOptionalWrites = kReduceWrites;

  // Until `finalize`, kGradScale is the factor of the scattered gradient.
  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::prepare(params, channel, constants);
    constants[kGradScale] = params.training ? 1 : constants[kScale];
  }

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    const Argmax<Math, Base> argmax(constants, elements);
    Value selected[kNumOperands];
    selected[kInput] = argmax.norm_input;
    selected[kGrad] = elements[kGrad];
    Base::reduce(constants, selected, sums);
    const Value grad = selected[kGradPre] * constants[kGradScale];
    TALU_UNROLL
    for (int i = 0; i < kWindowSize; ++i) {
      // TaLU's backward gives NaN at a NaN input, even for a gradient of 0.
      const Value x = elements[kInput + i];
      elements[kGradInput + i] = argmax.scatter(i, grad, Math::if_equal(x, x, Value{}, x));
    }
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs,
                                          Scalar* constants) {
    Base::finalize_in_mode(params, channel, totals, write_outputs, constants, !params.training);
  }

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    const Argmax<Math, Base> argmax(constants, elements);
    Value unused{};
    const Value grad_pre = talu_backward<Math>(Base::normalize(constants, argmax.norm_input),
                                               elements[kGrad], constants[kAlpha], unused);
    TALU_UNROLL
    for (int i = 0; i < kWindowSize; ++i) {
      elements[kGradInput + i] =
          Math::fma(argmax.scatter(i, grad_pre), constants[kScale],
                    Base::grad_through_stats(constants, elements[kInput + i]));
    }
  }
};

// Optionally scatters the output's gradient, for TaluNormBackwardElemt.
template <class Math>
struct TaluNormPoolBackwardReduce : TaluNormBackwardReduce<Math> {
  using Base = TaluNormBackwardReduce<Math>;
  using Value = typename Math::Value;
  static constexpr unsigned kStridedOperands = kWindowOperands, kReduceReads = kPoolBackwardReads;
  static constexpr unsigned kReduceWrites = window_mask(kGradInput),
                            kOptionalWrites = kReduceWrites;

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    const Argmax<Math, Base> argmax(constants, elements);
    Base::accumulate_grads(constants, argmax.norm_input, elements[kGrad], sums);
    TALU_UNROLL
    for (int i = 0; i < kWindowSize; ++i) {
      elements[kGradInput + i] = argmax.scatter(i, elements[kGrad]);
    }
  }
};

template <class Math>
struct TaluNormPoolBackwardElemt : TaluNormBackwardElemt<Math> {
  using Base = TaluNormBackwardElemt<Math>;
  using Value = typename Math::Value;
  static constexpr unsigned kStridedOperands = kWindowOperands, kReduceReads = kPoolBackwardReads;
  static constexpr unsigned kReduceWrites = window_mask(kGradInput);

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    const Argmax<Math, Base> argmax(constants, elements);
    TALU_UNROLL
    for (int i = 0; i < kWindowSize; ++i) {
      Value unpooled[kNumOperands];
      unpooled[kInput] = elements[kInput + i];
      unpooled[kGrad] = argmax.scatter(i, elements[kGrad]);
      Base::reduce(constants, unpooled, sums);
      elements[kGradInput + i] = unpooled[kGradInput];
    }
  }
};

}  // namespace talu
