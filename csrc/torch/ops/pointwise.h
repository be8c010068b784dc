// The pointwise operators' kernel entries, for either backend.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include <tuple>

#include "torch/params_builder.h"

namespace talu::binding {

template <class Backend>
struct PointwiseKernels {
  using Builder = KernelParamsBuilder<Backend>;

  static Tensor talu(const Tensor& input, const OptionalTensor& alpha, double alpha_value,
                     int64_t dim) {
    return run_forward(OpKind::kTalu, input, {}, {}, alpha, alpha_value, dim);
  }

  static Tensor bias_talu(const Tensor& input, const Tensor& bias, const OptionalTensor& alpha,
                          double alpha_value, int64_t dim) {
    return run_forward(OpKind::kBiasTalu, input, bias, {}, alpha, alpha_value, dim);
  }

  static Tensor add_talu(const Tensor& input, const Tensor& other, const OptionalTensor& alpha,
                         double alpha_value, int64_t dim) {
    return run_forward(OpKind::kAddTalu, input, {}, other, alpha, alpha_value, dim);
  }

  static Tensor gated_talu(const Tensor& gate, const Tensor& up, const OptionalTensor& alpha,
                           double alpha_value, int64_t dim) {
    Tensor output = Builder::allocate_like(gate);
    Builder builder(output, get_channel_dim({}, alpha, dim));
    builder.set_alpha(alpha, alpha_value);
    set_gated_inputs(builder, gate, up);
    builder.set_output(kOutput, output, "output");
    builder.run(OpKind::kGatedTalu);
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
    Builder builder(input, get_channel_dim({}, alpha, dim));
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

  // Returns the gradients of the input, which is also that of `other`, of the bias and of alpha.
  static std::tuple<Tensor, OptionalTensor, OptionalTensor> talu_backward(
      const Tensor& grad_output, const Tensor& input, const OptionalTensor& bias,
      const OptionalTensor& other, const OptionalTensor& alpha, double alpha_value, int64_t dim,
      bool alpha_requires_grad) {
    TORCH_CHECK_VALUE(!is_defined(bias) || !is_defined(other), "bias or other must be None");
    Builder builder(input, get_channel_dim(bias, alpha, dim));
    set_operands(builder, bias, other, alpha, alpha_value);
    Tensor grad_input = builder.allocate_output(kGradInput);
    OptionalTensor grad_bias = builder.allocate_grad(bias, builder.params.grad_bias);
    const OpKind op = is_defined(bias)    ? OpKind::kBiasTaluBackward
                      : is_defined(other) ? OpKind::kAddTaluBackward
                                          : OpKind::kTaluBackward;
    OptionalTensor grad_alpha = run_backward(builder, op, grad_output, alpha, alpha_requires_grad);
    return {std::move(grad_input), std::move(grad_bias), std::move(grad_alpha)};
  }

  // Returns the gradients of the gate, of `up` and of alpha.
  static std::tuple<Tensor, Tensor, OptionalTensor> gated_talu_backward(
      const Tensor& grad_output, const Tensor& gate, const Tensor& up, const OptionalTensor& alpha,
      double alpha_value, int64_t dim, bool alpha_requires_grad) {
    Tensor grad_gate = Builder::allocate_like(gate);
    Builder builder(grad_gate, get_channel_dim({}, alpha, dim));
    builder.set_alpha(alpha, alpha_value);
    set_gated_inputs(builder, gate, up);
    builder.set_output(kGradInput, grad_gate, "grad_gate");
    Tensor grad_up = builder.allocate_output(kGradOther);
    OptionalTensor grad_alpha =
        run_backward(builder, OpKind::kGatedTaluBackward, grad_output, alpha, alpha_requires_grad);
    return {std::move(grad_gate), std::move(grad_up), std::move(grad_alpha)};
  }

  static void register_kernels(torch::Library& library) {
    library.impl("talu", TORCH_FN(talu));
    library.impl("talu_", TORCH_FN(talu_));
    library.impl("talu_save_input_", TORCH_FN(talu_save_input_));
    library.impl("bias_talu", TORCH_FN(bias_talu));
    library.impl("add_talu", TORCH_FN(add_talu));
    library.impl("gated_talu", TORCH_FN(gated_talu));
    library.impl("forward_backward", TORCH_FN(forward_backward));
    library.impl("talu_backward", TORCH_FN(talu_backward));
    library.impl("gated_talu_backward", TORCH_FN(gated_talu_backward));
  }

 private:
  static std::optional<int64_t> get_channel_dim(const OptionalTensor& bias,
                                                const OptionalTensor& alpha, int64_t dim) {
    if (is_defined(bias) || (is_defined(alpha) && alpha->numel() != 1)) return dim;
    return std::nullopt;
  }

  static void set_operands(Builder& builder, const OptionalTensor& bias,
                           const OptionalTensor& other, const OptionalTensor& alpha,
                           double alpha_value) {
    builder.set_alpha(alpha, alpha_value);
    builder.params.bias = builder.get_channel_array(bias, "bias");
    if (is_defined(other)) builder.set_input(kOther, *other, "other");
  }

  // Both inputs may be strided, so `builder` takes its geometry from a dense output.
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

  static Tensor run_forward(OpKind op, const Tensor& input, const OptionalTensor& bias,
                            const OptionalTensor& other, const OptionalTensor& alpha,
                            double alpha_value, int64_t dim) {
    Builder builder(input, get_channel_dim(bias, alpha, dim));
    set_operands(builder, bias, other, alpha, alpha_value);
    Tensor output = builder.allocate_output(kOutput);
    builder.run(op);
    return output;
  }

  static void run_inplace(const Tensor& input, const OptionalTensor& saved,
                          const OptionalTensor& alpha, double alpha_value, int64_t dim) {
    check_writable(input, "input");
    if (is_defined(alpha)) at::assert_no_overlap(input, *alpha);
    Builder builder(input, get_channel_dim({}, alpha, dim));
    builder.set_alpha(alpha, alpha_value);
    builder.set_output(kOutput, builder.input(), "input");
    if (is_defined(saved)) builder.set_output(kSaved, *saved, "saved");
    builder.run(is_defined(saved) ? OpKind::kTaluSaveInput : OpKind::kTalu);
    if (!builder.input().is_same(input)) input.copy_(builder.input());
  }

  // Returns alpha's gradient.
  static OptionalTensor run_backward(Builder& builder, OpKind op, const Tensor& grad_output,
                                     const OptionalTensor& alpha, bool alpha_requires_grad) {
    KernelParams& params = builder.params;
    builder.set_input(kGrad, grad_output, "grad_output");
    OptionalTensor grad_alpha;
    if (alpha_requires_grad) grad_alpha = builder.allocate_grad(alpha, params.grad_alpha);
    builder.run(op, params.grad_bias.data || params.grad_alpha.data ? kAllStages : kReduce);
    return grad_alpha;
  }
};

}  // namespace talu::binding
