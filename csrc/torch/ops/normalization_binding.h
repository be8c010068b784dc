// The normalization operators: schemas, autograd and Python binding.
#pragma once

#include "torch/autograd.h"
#include "torch/operators.h"
#include "torch/ops/normalization.h"

namespace talu::binding {

TORCH_LIBRARY_FRAGMENT(talu_cuda, library) {
  const std::string settings = "float? momentum, float eps, Tensor? moments) -> (Tensor, Tensor)";
  const std::string backward =
      ", Tensor grad_output, Tensor stats) -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, "
      "Tensor?)";
  const auto define = [&](const std::string& name, const std::string& rest) {
    define_operator(library, name + "(" + Chain::kSchema + rest);
  };
  define("batch_norm_talu",
         ", Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, " +
             settings);
  define("norm_talu",
         ", Tensor? running_mean, Tensor? running_var, Tensor? num_batches_tracked, " + settings);
  define("norm_talu_elemt", ", Tensor stats) -> Tensor");
  define("norm_talu_backward", backward);
  define("batch_norm_stats", ") -> Tensor");
  define("batch_norm_backward_reduce", backward);
  define("batch_norm_backward_elemt",
         ", Tensor grad_pre, Tensor stats, Tensor sums) -> (Tensor, Tensor?, Tensor?)");
}

namespace {

namespace ops {
TALU_OPERATOR(batch_norm_talu, ChainOperator<&NormKernels::forward<true>>::call);
TALU_OPERATOR(norm_talu, ChainOperator<&NormKernels::forward<false>>::call);
TALU_OPERATOR(norm_talu_backward, ChainOperator<NormKernels::backward>::call);
}  // namespace ops

// Backward finds a parameter's values in the stats, so it may be updated in the meantime. This
// keeps its shape, dtype and history, if it needs a gradient, but not its version.
Tensor make_placeholder(const OptionalTensor& parameter) {
  if (!to_tensor(parameter).requires_grad()) return {};
  return share_history(
      is_traced(*parameter) ? at::empty_like(*parameter) : parameter->variable_data(), *parameter);
}

struct NormTaluBackward : torch::autograd::Function<NormTaluBackward> {
  static constexpr bool is_traceable = true;

  struct Call {
    const Chain& chain;
    const Tensor &output, &stats;
    double eps;
  };

  static Tensor forward(AutogradContext* context, const Tensor& input,
                        const OptionalTensor& residual, const OptionalTensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& alpha,
                        const OptionalTensor& input_bias, const Call& call) {
    context->set_materialize_grads(false);
    context->save_for_backward({input, to_tensor(residual), make_placeholder(weight),
                                make_placeholder(bias), to_tensor(alpha),
                                make_placeholder(input_bias), call.stats});
    context->saved_data["alpha_value"] = call.chain.alpha_value;
    context->saved_data["flags"] = call.chain.flags;
    context->saved_data["group_count"] = call.chain.group_count;
    context->saved_data["eps"] = call.eps;
    return call.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(7);
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const Chain chain{saved[0],
                      to_optional(saved[1]),
                      to_optional(saved[2]),
                      to_optional(saved[3]),
                      to_optional(saved[4]),
                      to_optional(saved[5]),
                      data["alpha_value"].toDouble(),
                      data["flags"].toInt(),
                      data["group_count"].toInt()};
    if (needs_composite_backward(grads[0])) {
      const auto arguments = chain.call([](const auto&... each) { return std::tuple(each...); });
      return run_composite_backward("differentiate_normalization", grads[0], arguments, saved[6],
                                    data["eps"].toDouble());
    }
    const at::AutoDispatchBelowADInplaceOrView guard;
    return std::apply(
        [](const auto&... grad) { return variable_list{to_tensor(grad)..., Tensor()}; },
        chain.call(ops::norm_talu_backward, grads[0], saved[6]));
  }
};

// The input and the residual in the layout in which an op saves them. The pointwise ops agree.
std::tuple<Tensor, OptionalTensor> to_saved_layout(const Chain& chain) {
  Tensor input = is_traced(chain.input) ? chain.input : make_dense(to_kernel_layout(chain));
  OptionalTensor residual = match_strides(input, chain.residual);
  return {std::move(input), std::move(residual)};
}

template <auto op>
std::tuple<Tensor, Tensor> norm_talu_autograd(const Chain& chain,
                                              const OptionalTensor& running_mean,
                                              const OptionalTensor& running_var,
                                              const OptionalTensor& batches_tracked,
                                              std::optional<double> momentum, double eps,
                                              const OptionalTensor& moments) {
  TORCH_CHECK(!requires_grad(running_mean, running_var),
              "running_mean and running_var cannot have requires_grad True");
  const auto forward = [&](const Chain& chain) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return chain.call(op, running_mean, running_var, batches_tracked, momentum, eps, moments);
  };
  if (!needs_grad_fn(chain.input, chain.residual, chain.weight, chain.bias, chain.alpha,
                     chain.input_bias)) {
    return forward(chain);
  }
  TORCH_CHECK(!is_defined(moments), "moments must be None under autograd");
  const auto [input, residual] = to_saved_layout(chain);
  auto [output, stats] = forward(chain.with_inputs(input, residual));
  output =
      NormTaluBackward::apply(input, residual, chain.weight, chain.bias, chain.alpha,
                              chain.input_bias, NormTaluBackward::Call{chain, output, stats, eps});
  return {std::move(output), std::move(stats)};
}

}  // namespace

TORCH_LIBRARY_IMPL(talu_cuda, CPU, library) { NormKernels::register_kernels(library); }
TORCH_LIBRARY_IMPL(talu_cuda, CUDA, library) { NormKernels::register_kernels(library); }

TORCH_LIBRARY_IMPL(talu_cuda, Autograd, library) {
  library.impl("batch_norm_talu", &ChainOperator<&norm_talu_autograd<ops::batch_norm_talu>>::call);
  library.impl("norm_talu", &ChainOperator<&norm_talu_autograd<ops::norm_talu>>::call);
}

inline void bind_normalization_ops(py::module_& module) {
  bind_function<ops::batch_norm_talu>(module, "batch_norm_talu");
  bind_function<ops::norm_talu>(module, "norm_talu");
  bind_function<ChainOperator<to_saved_layout>::call>(module, "to_saved_layout");
}

}  // namespace talu::binding
