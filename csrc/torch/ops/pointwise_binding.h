// The pointwise operators: schemas, autograd and Python binding.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "torch/autograd.h"
#include "torch/cpu_backend.h"
#include "torch/operators.h"
#include "torch/ops/pointwise.h"

namespace talu::binding {

TORCH_LIBRARY_FRAGMENT(talu_cuda, library) {
  const std::string alpha = "Tensor? alpha, float alpha_value, int dim";
  for (const std::string& schema : {
           "talu(Tensor input, " + alpha + ") -> Tensor",
           "bias_talu(Tensor input, Tensor bias, " + alpha + ") -> Tensor",
           "add_talu(Tensor input, Tensor other, " + alpha + ") -> Tensor",
           "gated_talu(Tensor gate, Tensor up, " + alpha + ") -> Tensor",
           "talu_save_input_(Tensor(a!) input, Tensor(b!) saved, " + alpha + ") -> ()",
           "forward_backward(Tensor input, Tensor grad_output, " + alpha +
               ") -> (Tensor, Tensor, Tensor)",
           "talu_backward(Tensor grad_output, Tensor input, Tensor? bias, Tensor? other, " + alpha +
               ", bool alpha_requires_grad) -> (Tensor, Tensor?, Tensor?)",
           "gated_talu_backward(Tensor grad_output, Tensor gate, Tensor up, " + alpha +
               ", bool alpha_requires_grad) -> (Tensor, Tensor, Tensor?)",
       }) {
    define_operator(library, schema);
  }
  // Not PT2-compliant: torch cannot functionalize an operator that returns its input.
  library.def(("talu_(Tensor(a!) input, " + alpha + ") -> Tensor(a!)").c_str());
}

namespace {

using CpuPointwiseKernels = PointwiseKernels<CpuBackend>;

namespace ops {
TALU_OPERATOR(talu, CpuPointwiseKernels::talu);
TALU_OPERATOR(talu_, CpuPointwiseKernels::talu_);
TALU_OPERATOR(talu_save_input_, CpuPointwiseKernels::talu_save_input_);
TALU_OPERATOR(bias_talu, CpuPointwiseKernels::bias_talu);
TALU_OPERATOR(add_talu, CpuPointwiseKernels::add_talu);
TALU_OPERATOR(gated_talu, CpuPointwiseKernels::gated_talu);
TALU_OPERATOR(forward_backward, CpuPointwiseKernels::forward_backward);
TALU_OPERATOR(talu_backward, CpuPointwiseKernels::talu_backward);
TALU_OPERATOR(gated_talu_backward, CpuPointwiseKernels::gated_talu_backward);
}  // namespace ops

// Gives `copy`, which a kernel has filled with the input's old values, the input's history.
struct SavedInputBackward : torch::autograd::Function<SavedInputBackward> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor&, const Tensor* copy) {
    context->set_materialize_grads(false);
    return *copy;
  }

  static variable_list backward(AutogradContext*, const variable_list& grads) {
    return {grads[0], {}};
  }
};

struct TaluBackward : torch::autograd::Function<TaluBackward> {
  static constexpr bool is_traceable = true;
  enum Flag { kAlphaRequiresGrad = 1, kGated = 2 };

  struct Call {
    const Tensor &output, &saved_input;
    double alpha_value;
    int64_t dim;
    bool gated = false;  // Whether `other` multiplies the output, instead of adding to the input.
  };

  static Tensor forward(AutogradContext* context, const Tensor&, const OptionalTensor& bias,
                        const OptionalTensor& other, const OptionalTensor& alpha,
                        const Call& call) {
    context->set_materialize_grads(false);
    context->save_for_backward(
        {call.saved_input, to_tensor(bias), to_tensor(other), to_tensor(alpha)});
    context->saved_data["alpha_value"] = call.alpha_value;
    context->saved_data["dim"] = call.dim;
    context->saved_data["flags"] =
        to_tensor(alpha).requires_grad() * kAlphaRequiresGrad | call.gated * kGated;
    return call.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(5);
    const variable_list saved = context->get_saved_variables();
    const Tensor& input = saved[0];
    const OptionalTensor bias = to_optional(saved[1]), other = to_optional(saved[2]),
                         alpha = to_optional(saved[3]);
    const double alpha_value = context->saved_data["alpha_value"].toDouble();
    const int64_t dim = context->saved_data["dim"].toInt();
    const int64_t flags = context->saved_data["flags"].toInt();
    const bool alpha_requires_grad = flags & kAlphaRequiresGrad, gated = flags & kGated;
    if (needs_composite_backward(grads[0])) {
      return run_composite_backward("talu_cuda._ops.pointwise", grads[0], input, bias, other, alpha,
                                    alpha_value, dim, gated);
    }
    const at::AutoDispatchBelowADInplaceOrView guard;
    if (gated) {
      const auto [grad_gate, grad_up, grad_alpha] = ops::gated_talu_backward(
          grads[0], input, *other, alpha, alpha_value, dim, alpha_requires_grad);
      return {grad_gate, {}, grad_up, to_tensor(grad_alpha), {}};
    }
    const auto [grad_input, grad_bias, grad_alpha] = ops::talu_backward(
        grads[0], input, bias, other, alpha, alpha_value, dim, alpha_requires_grad);
    return {
        grad_input, to_tensor(grad_bias), other ? grad_input : Tensor(), to_tensor(grad_alpha), {}};
  }
};

// Calls `forward(input, other)` below autograd, and records the node.
template <class Forward>
Tensor run_with_autograd(const Tensor& input, const OptionalTensor& bias,
                         const OptionalTensor& other, const OptionalTensor& alpha,
                         double alpha_value, int64_t dim, bool gated, Forward forward) {
  if (!needs_grad_fn(input, bias, other, alpha)) {
    return call_below_autograd([&] { return forward(input, other); });
  }
  const bool is_addressable =
      gated && !is_traced(input) && !is_traced(*other) && find_common_gap(input, *other);
  const Tensor saved_input = is_addressable ? input : make_dense(input);
  const OptionalTensor saved_other = match_strides(saved_input, other);
  const Tensor output = call_below_autograd([&] { return forward(saved_input, saved_other); });
  return TaluBackward::apply(saved_input, bias, saved_other, alpha,
                             TaluBackward::Call{output, saved_input, alpha_value, dim, gated});
}

Tensor talu_autograd(const Tensor& input, const OptionalTensor& alpha, double alpha_value,
                     int64_t dim) {
  return run_with_autograd(
      input, {}, {}, alpha, alpha_value, dim, /*gated=*/false,
      [&](auto& input, auto&) { return ops::talu(input, alpha, alpha_value, dim); });
}

Tensor bias_talu_autograd(const Tensor& input, const Tensor& bias, const OptionalTensor& alpha,
                          double alpha_value, int64_t dim) {
  return run_with_autograd(
      input, bias, {}, alpha, alpha_value, dim, /*gated=*/false,
      [&](auto& input, auto&) { return ops::bias_talu(input, bias, alpha, alpha_value, dim); });
}

Tensor add_talu_autograd(const Tensor& input, const Tensor& other, const OptionalTensor& alpha,
                         double alpha_value, int64_t dim) {
  return run_with_autograd(input, {}, other, alpha, alpha_value, dim, /*gated=*/false,
                           [&](auto& input, auto& other) {
                             return ops::add_talu(input, *other, alpha, alpha_value, dim);
                           });
}

Tensor gated_talu_autograd(const Tensor& gate, const Tensor& up, const OptionalTensor& alpha,
                           double alpha_value, int64_t dim) {
  return run_with_autograd(
      gate, {}, up, alpha, alpha_value, dim, /*gated=*/true,
      [&](auto& gate, auto& up) { return ops::gated_talu(gate, *up, alpha, alpha_value, dim); });
}

Tensor& talu_inplace_or_view(Tensor& input, const OptionalTensor& alpha, double alpha_value,
                             int64_t dim) {
  call_below_autograd([&] { ops::talu_(input, alpha, alpha_value, dim); });
  torch::autograd::increment_version(input);
  return input;
}

Tensor& talu_inplace_autograd(Tensor& input, const OptionalTensor& alpha, double alpha_value,
                              int64_t dim) {
  if (!needs_grad_fn(input, alpha)) return talu_inplace_or_view(input, alpha, alpha_value, dim);
  torch::autograd::check_inplace(input, /*requires_grad=*/true);
  // torch's fallback for negative views corrupts memory when the operator returns nothing.
  if (input.is_neg()) return input.copy_(ops::talu(input.clone(), alpha, alpha_value, dim));
  const Tensor copy = call_below_autograd([&] {
    Tensor saved = at::empty_like(input);
    ops::talu_save_input_(input, saved, alpha, alpha_value, dim);
    return saved;
  });
  const Tensor saved_input = SavedInputBackward::apply(input, &copy);
  // Compiled autograd rejects `mark_dirty`, so record the node on a placeholder and rebase onto it.
  const Tensor placeholder =
      TaluBackward::apply(input, OptionalTensor(), OptionalTensor(), alpha,
                          TaluBackward::Call{input.tensor_data(), saved_input, alpha_value, dim});
  // A view derives its grad_fn from the base's at the first read after a version change. No read
  // may come between these two calls, or the view would keep a grad_fn that skips this op.
  torch::autograd::increment_version(input);
  torch::autograd::impl::rebase_history(input, torch::autograd::impl::gradient_edge(placeholder));
  return input;
}

std::tuple<Tensor, Tensor, Tensor> forward_backward_autograd(const Tensor& input,
                                                             const Tensor& grad_output,
                                                             const OptionalTensor& alpha,
                                                             double alpha_value, int64_t dim) {
  return call_below_autograd(
      [&] { return ops::forward_backward(input, grad_output, alpha, alpha_value, dim); });
}

}  // namespace

TORCH_LIBRARY_IMPL(talu_cuda, CPU, library) { CpuPointwiseKernels::register_kernels(library); }

TORCH_LIBRARY_IMPL(talu_cuda, Autograd, library) {
  library.impl("talu", TORCH_FN(talu_autograd));
  library.impl("talu_", TORCH_FN(talu_inplace_autograd));
  library.impl("bias_talu", TORCH_FN(bias_talu_autograd));
  library.impl("add_talu", TORCH_FN(add_talu_autograd));
  library.impl("gated_talu", TORCH_FN(gated_talu_autograd));
  library.impl("forward_backward", TORCH_FN(forward_backward_autograd));
}

TORCH_LIBRARY_IMPL(talu_cuda, ADInplaceOrView, library) {
  library.impl("talu_", TORCH_FN(talu_inplace_or_view));
}

inline void bind_pointwise_ops(py::module_& module) {
  bind_function<ops::talu>(module, "talu");
  bind_function<ops::talu_>(module, "talu_");
  bind_function<ops::bias_talu>(module, "bias_talu");
  bind_function<ops::add_talu>(module, "add_talu");
  bind_function<ops::gated_talu>(module, "gated_talu");
  bind_function<ops::forward_backward>(module, "forward_backward");
}

}  // namespace talu::binding
