// The pointwise operators: schemas, autograd and Python binding.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "torch/autograd.h"
#include "torch/operators.h"
#include "torch/ops/pointwise.h"

namespace talu::binding {

TORCH_LIBRARY_FRAGMENT(talu_cuda, library) {
  const std::string operands = "Tensor input, Tensor? other, int role, ";
  const std::string alpha = "Tensor? alpha, float alpha_value, int dim";
  for (const std::string& schema : {
           "talu(" + operands + alpha + ") -> Tensor",
           "talu_save_input_(Tensor(a!) input, Tensor(b!) saved, " + alpha + ") -> ()",
           "forward_backward(Tensor input, Tensor grad_output, " + alpha +
               ") -> (Tensor, Tensor, Tensor)",
           "talu_backward(Tensor grad_output, " + operands + alpha +
               ", bool alpha_requires_grad) -> (Tensor, Tensor?, Tensor?)",
       }) {
    define_operator(library, schema);
  }
  // Not PT2-compliant: torch cannot functionalize an operator that returns its input.
  library.def(("talu_(Tensor(a!) input, " + alpha + ") -> Tensor(a!)").c_str());
}

namespace {

namespace ops {
TALU_OPERATOR(talu, PointwiseKernels::talu);
TALU_OPERATOR(talu_, PointwiseKernels::talu_);
TALU_OPERATOR(talu_save_input_, PointwiseKernels::talu_save_input_);
TALU_OPERATOR(forward_backward, PointwiseKernels::forward_backward);
TALU_OPERATOR(talu_backward, PointwiseKernels::talu_backward);
}  // namespace ops

struct TaluBackward : torch::autograd::Function<TaluBackward> {
  static constexpr bool is_traceable = true;
  enum Flag { kRoleMask = 3, kAlphaRequiresGrad = 4 };

  struct Call {
    const Tensor &output, &saved_input, &saved_other;
    int64_t role;
    double alpha_value;
    int64_t dim;
  };

  static Tensor forward(AutogradContext* context, const Tensor&, const OptionalTensor&,
                        const OptionalTensor& alpha, const Call& call) {
    context->set_materialize_grads(false);
    context->save_for_backward({call.saved_input, call.saved_other, to_tensor(alpha)});
    context->saved_data["alpha_value"] = call.alpha_value;
    context->saved_data["dim"] = call.dim;
    context->saved_data["flags"] =
        call.role | to_tensor(alpha).requires_grad() * kAlphaRequiresGrad;
    return call.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(4);
    const variable_list saved = context->get_saved_variables();
    const Tensor& input = saved[0];
    const OptionalTensor other = to_optional(saved[1]), alpha = to_optional(saved[2]);
    const double alpha_value = context->saved_data["alpha_value"].toDouble();
    const int64_t dim = context->saved_data["dim"].toInt();
    const int64_t flags = context->saved_data["flags"].toInt(), role = flags & kRoleMask;
    if (needs_composite_backward(grads[0])) {
      return run_composite_backward("differentiate_pointwise", grads[0], input, other, role, alpha,
                                    alpha_value, dim);
    }
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [grad_input, grad_other, grad_alpha] = ops::talu_backward(
        grads[0], input, other, role, alpha, alpha_value, dim, flags & kAlphaRequiresGrad);
    return {grad_input,
            role == kAsAddend ? grad_input : to_tensor(grad_other),
            to_tensor(grad_alpha),
            {}};
  }
};

Tensor talu_autograd(const Tensor& input, const OptionalTensor& other, int64_t role,
                     const OptionalTensor& alpha, double alpha_value, int64_t dim) {
  const auto forward = [&](const Tensor& input, const OptionalTensor& other) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return ops::talu(input, other, role, alpha, alpha_value, dim);
  };
  if (!needs_grad_fn(input, other, alpha)) return forward(input, other);
  const bool is_addressable = role == kAsFactor && is_defined(other) && !is_traced(input) &&
                              !is_traced(*other) && find_common_gap(input, *other);
  const Tensor operand = is_addressable ? input : make_dense(input);
  const OptionalTensor other_operand = role == kAsBias ? other : match_strides(operand, other);
  const Tensor output = forward(operand, other_operand);
  // An add saves no operand, so the bias may be updated before backward.
  const Tensor saved_other =
      role == kAsBias ? share_history(call_below_autograd([&] { return other->clone(); }), *other)
                      : to_tensor(other_operand);
  return TaluBackward::apply(
      operand, other_operand, alpha,
      TaluBackward::Call{output, operand, saved_other, role, alpha_value, dim});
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
  if (input.is_neg()) {
    return input.copy_(ops::talu(input.clone(), {}, kAbsent, alpha, alpha_value, dim));
  }
  const Tensor copy = call_below_autograd([&] {
    Tensor saved = at::empty_like(input);
    ops::talu_save_input_(input, saved, alpha, alpha_value, dim);
    return saved;
  });
  const Tensor saved_input = share_history(copy, input);
  // Compiled autograd rejects `mark_dirty`, so record the node on a placeholder and rebase onto it.
  const Tensor placeholder = TaluBackward::apply(
      input, OptionalTensor(), alpha,
      TaluBackward::Call{input.tensor_data(), saved_input, {}, kAbsent, alpha_value, dim});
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

TORCH_LIBRARY_IMPL(talu_cuda, CPU, library) { PointwiseKernels::register_kernels(library); }
TORCH_LIBRARY_IMPL(talu_cuda, CUDA, library) { PointwiseKernels::register_kernels(library); }

TORCH_LIBRARY_IMPL(talu_cuda, Autograd, library) {
  library.impl("talu", TORCH_FN(talu_autograd));
  library.impl("talu_", TORCH_FN(talu_inplace_autograd));
  library.impl("forward_backward", TORCH_FN(forward_backward_autograd));
}

TORCH_LIBRARY_IMPL(talu_cuda, ADInplaceOrView, library) {
  library.impl("talu_", TORCH_FN(talu_inplace_or_view));
}

inline void bind_pointwise_ops(py::module_& module) {
  bind_function<ops::talu>(module, "talu");
  bind_function<ops::talu_>(module, "talu_");
  bind_function<ops::forward_backward>(module, "forward_backward");
}

}  // namespace talu::binding
