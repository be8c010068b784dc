// BatchNorm -> TaLU, with an optional residual in between, and TaLU -> BatchNorm.
#pragma once

#include "core/batch_norm.h"

namespace talu {

// Shared by forward and backward, so that both compute the same pre-activation.
template <class Math, bool residual>
struct NormTalu : BatchNorm<Math> {
  using Base = BatchNorm<Math>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr int kNumConstants = 1 + kScale;
  static constexpr unsigned kOperands =
      residual ? operand_mask(kInput, kOther) : operand_mask(kInput);

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::load_forward_constants(params, channel, constants);
  }

  static TALU_KERNEL_INLINE Value norm_input(const Value*, const Value* elements) {
    return elements[kInput];
  }

  static TALU_KERNEL_INLINE Value pre_activation(const Value* constants, const Value* elements) {
    const Value normalized = Base::normalize(constants, elements[kInput]);
    if constexpr (residual) return normalized + elements[kOther];
    return normalized;
  }

  static TALU_KERNEL_INLINE Value output(const Value* constants, const Value* elements) {
    return talu_forward<Math>(pre_activation(constants, elements), constants[kAlpha]);
  }
};

template <class Math, bool residual>
struct NormTaluForward : NormTalu<Math, residual> {
  using Base = NormTalu<Math, residual>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr int kNumSums = 2;
  static constexpr unsigned kReduceReads = operand_mask(kInput);
  static constexpr unsigned kApplyReads = Base::kOperands, kApplyWrites = operand_mask(kOutput);

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::prepare_stats(params, channel, constants);
  }

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    Base::accumulate_stats(constants, elements[kInput], sums);
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs,
                                          Scalar* constants) {
    const double input_bias = load_channel<Math, double>(params.input_bias, channel);
    Base::finalize_stats(params, channel, totals, write_outputs, input_bias, constants);
  }

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    elements[kOutput] = Base::output(constants, elements);
  }
};

// The source of the pre-activation's gradient, when the input's gradient is computed.
enum class GradPre {
  kRecomputed,  // The second pass computes it again, which saves a write.
  kStored,      // The first pass stores it, which saves arithmetic.
  kFrozen,      // With fixed statistics there is no second pass.
};

template <class Math, bool residual, GradPre source>
struct NormTaluBackward : NormTalu<Math, residual> {
  using Base = NormTalu<Math, residual>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr bool kStored = source == GradPre::kStored, kFrozen = source == GradPre::kFrozen;
  static constexpr int kNumConstants = 1 + kGradBias, kNumSums = 1 + kGradCenteredSum;
  static constexpr unsigned kReduceReads = Base::kOperands | operand_mask(kGrad);
  static constexpr unsigned kReduceWrites =
      (residual || kStored ? operand_mask(kGradPre) : 0) | (kFrozen ? operand_mask(kGradInput) : 0);
  static constexpr unsigned kApplyReads =
      kFrozen ? 0 : (kStored ? operand_mask(kInput, kGradPre) : kReduceReads);
  static constexpr unsigned kApplyWrites = kFrozen ? 0 : operand_mask(kGradInput);

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::load_backward_constants(params, channel, constants);
  }

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    elements[kGradPre] = grad_pre(constants, elements, sums[kAlphaSum]);
    Base::accumulate_grads(constants, elements[kInput], elements[kGradPre], sums);
    if constexpr (kFrozen) elements[kGradInput] = elements[kGradPre] * constants[kScale];
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs,
                                          Scalar* constants) {
    finalize_in_mode(params, channel, totals, write_outputs, constants, kFrozen);
  }

  static TALU_KERNEL_INLINE void finalize_in_mode(const KernelParams& params, int64_t channel,
                                                  const double* totals, bool write_outputs,
                                                  Scalar* constants, bool frozen) {
    if (!(params.stages & kReduce)) return Base::load_grad_constants(params, channel, constants);
    Base::finalize_grads(params, channel, totals, write_outputs, constants);
    if (!write_outputs) return;
    store_grad_alpha<Math>(params, channel, totals);
    // Batch statistics cancel a bias on the input.
    store_channel<Math>(params.grad_input_bias, channel,
                        frozen ? totals[kGradSum] * constants[kScale] : 0);
  }

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    Value unused{};
    if constexpr (!kStored) elements[kGradPre] = grad_pre(constants, elements, unused);
    elements[kGradInput] = Math::fma(elements[kGradPre], constants[kScale],
                                     Base::grad_through_stats(constants, elements[kInput]));
  }

  static TALU_KERNEL_INLINE Value grad_pre(const Value* constants, const Value* elements,
                                           Value& grad_alpha) {
    return talu_backward<Math>(Base::pre_activation(constants, elements), elements[kGrad],
                               constants[kAlpha], grad_alpha);
  }
};

// normalize(talu(input + input_bias)). The activation is recomputed in every pass, never stored.
template <class Math>
struct TaluNorm : BatchNorm<Math> {
  using Base = BatchNorm<Math>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr int kNumConstants = 1 + kInputBias;

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::load_backward_constants(params, channel, constants);
    constants[kInputBias] = Base::stat_at(params, kInputBiasRow, channel);
  }

  static TALU_KERNEL_INLINE Value activation(const Value* constants, const Value* elements) {
    return talu_forward<Math>(elements[kInput] + constants[kInputBias], constants[kAlpha]);
  }

  static TALU_KERNEL_INLINE Value norm_input(const Value* constants, const Value* elements) {
    return activation(constants, elements);
  }

  static TALU_KERNEL_INLINE Value output(const Value* constants, const Value* elements) {
    return Base::normalize(constants, activation(constants, elements));
  }
};

template <class Math>
struct TaluNormForward : TaluNorm<Math> {
  using Base = TaluNorm<Math>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr int kNumSums = 2;
  static constexpr unsigned kReduceReads = operand_mask(kInput);
  static constexpr unsigned kApplyReads = kReduceReads, kApplyWrites = operand_mask(kOutput);

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::prepare_stats(params, channel, constants);
    constants[kInputBias] = params.stages & kFinalize
                                ? load_channel<Math>(params.input_bias, channel)
                                : Base::stat_at(params, kInputBiasRow, channel);
    if (!(params.stages & kReduce)) return;
    const Value sample = Math::constant(constants[kMeanHi] + constants[kInputBias]);
    constants[kMeanHi] =
        Math::first_lane(talu_forward<Math>(sample, Math::constant(constants[kAlpha])));
  }

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    Base::accumulate_stats(constants, Base::activation(constants, elements), sums);
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs,
                                          Scalar* constants) {
    Base::finalize_stats(params, channel, totals, write_outputs, 0, constants);
    if (write_outputs && params.stats)
      Base::stat_at(params, kInputBiasRow, channel) = constants[kInputBias];
  }

  static TALU_KERNEL_INLINE void apply(const Value* constants, Value* elements) {
    elements[kOutput] = Base::output(constants, elements);
  }
};

// Backward is two ops, because the sums for alpha and the input's bias depend on BatchNorm's sums.
// The first stores grad_weight and grad_bias, and fills the sync buffer for the second.
template <class Math>
struct TaluNormBackwardReduce : TaluNorm<Math> {
  using Base = TaluNorm<Math>;
  using Value = typename Math::Value;
  static constexpr int kNumSums = 1 + kGradCenteredSum;
  static constexpr unsigned kReduceReads = operand_mask(kInput, kGrad);

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    Base::accumulate_grads(constants, Base::activation(constants, elements), elements[kGrad], sums);
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs,
                                          typename Math::Scalar* constants) {
    Base::finalize_grads(params, channel, totals, write_outputs, constants);
  }
};

// The second stores grad_input, grad_alpha and grad_input_bias. Eval mode passes no sync buffer.
template <class Math>
struct TaluNormBackwardElemt : TaluNorm<Math> {
  using Base = TaluNorm<Math>;
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;
  static constexpr int kNumSums = 1 + kGradSum;
  static constexpr unsigned kReduceReads = operand_mask(kInput, kGrad);
  static constexpr unsigned kReduceWrites = operand_mask(kGradInput);

  static TALU_KERNEL_INLINE void prepare(const KernelParams& params, int64_t channel,
                                         Scalar* constants) {
    Base::prepare(params, channel, constants);
    if (params.sync_buffer) Base::load_grad_constants(params, channel, constants);
  }

  static TALU_KERNEL_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    const TaluTerms<Math> talu(elements[kInput] + constants[kInputBias], constants[kAlpha]);
    // In eval mode kGradScale is 0, and an infinite activation must not turn the product into NaN.
    const Value through_stats = Math::if_equal(constants[kGradScale], Value{}, constants[kGradBias],
                                               Base::grad_through_stats(constants, talu.output()));
    const Value grad_activation = Math::fma(elements[kGrad], constants[kScale], through_stats);
    elements[kGradInput] = talu.backward(grad_activation, sums[kAlphaSum]);
    sums[kGradSum] += elements[kGradInput];
  }

  static TALU_KERNEL_INLINE void finalize(const KernelParams& params, int64_t channel,
                                          const double* totals, bool write_outputs, Scalar*) {
    if (!write_outputs) return;
    store_grad_alpha<Math>(params, channel, totals);
    store_channel<Math>(params.grad_input_bias, channel, totals[kGradSum]);
  }
};

}  // namespace talu
