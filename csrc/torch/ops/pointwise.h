// The pointwise operators' kernel entries.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include <tuple>

#include "torch/params_builder.h"

namespace talu::binding {

// What the operand `other` is: talu(input + bias), talu(input + addend) or talu(input) * factor.
enum OperandRole { kAbsent, kAsBias, kAsAddend, kAsFactor };

struct PointwiseKernels {
  using Builder = KernelParamsBuilder;

  static Tensor talu(const Tensor& input, const OptionalTensor& other, int64_t role,
                     const OptionalTensor& alpha, double alpha_value, int64_t dim) {
    Builder builder(get_layout_source(input, role), get_channel_dim(role, alpha, dim));
    builder.set_alpha(alpha, alpha_value);
    Tensor output = set_operands(builder, input, other, role, kOutput);
    builder.run(kForwardOps[role]);
    return output;
  }

  static Tensor& talu_(Tensor& input, const OptionalTensor& alpha, double alpha_value,
                       int64_t dim) {
    run_inplace(input, {}, alpha, alpha_value, dim);
    return input;
  }

  static void talu_save_input_(const Tensor& input, const Tensor& saved,
                               const OptionalTensor& alpha, double alpha_value, int64_t dim) {
    run_inplace(input, saved, alpha, alpha_value, dim);
  }

  static std::tuple<Tensor, Tensor, Tensor> forward_backward(const Tensor& input,
                                                             const Tensor& grad_output,
                                                             const OptionalTensor& alpha,
                                                             double alpha_value, int64_t dim) {
    Builder builder(input, get_channel_dim(kAbsent, alpha, dim));
    builder.set_alpha(alpha, alpha_value);
    builder.set_input(kGrad, grad_output, "grad_output");
    ChannelArray& grad_alpha = builder.params.grad_alpha;
    std::tuple results{builder.allocate_output(kOutput), builder.allocate_output(kGradInput),
                       is_defined(alpha)
                           ? *builder.allocate_grad(alpha, grad_alpha)
                           : builder.allocate_grad({}, get_opmath_type(input), grad_alpha)};
    builder.run(OpKind::kForwardBackward);
    return results;
  }

  // Returns the gradients of the input, of `other` (None if it equals the input's) and of alpha.
  static std::tuple<Tensor, OptionalTensor, OptionalTensor> talu_backward(
      const Tensor& grad_output, const Tensor& input, const OptionalTensor& other, int64_t role,
      const OptionalTensor& alpha, double alpha_value, int64_t dim, bool alpha_requires_grad) {
    Builder builder(get_layout_source(input, role), get_channel_dim(role, alpha, dim));
    KernelParams& params = builder.params;
    builder.set_alpha(alpha, alpha_value);
    Tensor grad_input = set_operands(builder, input, other, role, kGradInput);
    builder.set_input(kGrad, grad_output, "grad_output");
    OptionalTensor grad_other, grad_alpha;
    if (role == kAsBias) grad_other = builder.allocate_grad(other, params.grad_bias);
    if (role == kAsFactor) grad_other = builder.allocate_output(kGradOther);
    if (alpha_requires_grad) grad_alpha = builder.allocate_grad(alpha, params.grad_alpha);
    builder.run(kBackwardOps[role], role == kAsBias || grad_alpha ? kAllStages : kReduce);
    return {std::move(grad_input), std::move(grad_other), std::move(grad_alpha)};
  }

  static void register_kernels(torch::Library& library) {
    library.impl("talu", TORCH_FN(talu));
    library.impl("talu_", TORCH_FN(talu_));
    library.impl("talu_save_input_", TORCH_FN(talu_save_input_));
    library.impl("forward_backward", TORCH_FN(forward_backward));
    library.impl("talu_backward", TORCH_FN(talu_backward));
  }

 private:
  // By OperandRole.
  static constexpr OpKind kForwardOps[] = {OpKind::kTalu, OpKind::kBiasTalu, OpKind::kAddTalu,
                                           OpKind::kGatedTalu};
  static constexpr OpKind kBackwardOps[] = {OpKind::kTaluBackward, OpKind::kBiasTaluBackward,
                                            OpKind::kAddTaluBackward, OpKind::kGatedTaluBackward};

  static std::optional<int64_t> get_channel_dim(int64_t role, const OptionalTensor& alpha,
                                                int64_t dim) {
    if (role == kAsBias || (is_defined(alpha) && alpha->numel() != 1)) return dim;
    return std::nullopt;
  }

  // A gate may be strided, so its builder takes the geometry from a dense result.
  static Tensor get_layout_source(const Tensor& input, int64_t role) {
    return role == kAsFactor ? Builder::allocate_like(input) : input;
  }

  // Returns the tensor for the operand `result`.
  static Tensor set_operands(Builder& builder, const Tensor& input, const OptionalTensor& other,
                             int64_t role, Operand result) {
    TORCH_CHECK_VALUE(is_defined(other) ? kAbsent < role && role <= kAsFactor : role == kAbsent,
                      "role ", role, " does not fit `other`");
    if (role == kAsBias) builder.params.bias = builder.get_channel_array(other, "bias");
    if (role == kAsAddend) builder.set_input(kOther, *other, "other");
    if (role != kAsFactor) return builder.allocate_output(result);
    set_gated_inputs(builder, input, *other);
    builder.set_output(result, builder.input(), "the result");
    return builder.input();
  }

  static void set_gated_inputs(Builder& builder, const Tensor& gate, const Tensor& up) {
    builder.check_operand(up, gate.sizes(), "up");
    if (const std::optional<Gap> gap = find_common_gap(gate, up)) {
      builder.params.gaps[0] = *gap;
      builder.params.operands[kInput] = get_data(gate);
      builder.params.operands[kOther] = get_data(up);
    } else {
      builder.set_input(kInput, gate, "gate");
      builder.set_input(kOther, up, "up");
    }
  }

  static void run_inplace(const Tensor& input, const OptionalTensor& saved,
                          const OptionalTensor& alpha, double alpha_value, int64_t dim) {
    check_writable(input, "input");
    if (is_defined(alpha)) at::assert_no_overlap(input, *alpha);
    Builder builder(input, get_channel_dim(kAbsent, alpha, dim));
    builder.set_alpha(alpha, alpha_value);
    builder.set_output(kOutput, builder.input(), "input");
    if (is_defined(saved)) builder.set_output(kSaved, *saved, "saved");
    builder.run(is_defined(saved) ? OpKind::kTaluSaveInput : OpKind::kTalu);
    if (!builder.input().is_same(input)) input.copy_(builder.input());
  }
};

}  // namespace talu::binding
