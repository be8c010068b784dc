// The normalization operators' kernel entries. Each runs a stage of a Chain.
#pragma once

#include <torch/library.h>

#include "torch/ops/normalization_launcher.h"

namespace talu::binding {

struct NormKernels {
  // Returns the output and the stats. `moments`, from batch_norm_stats, replaces the reduction.
  // This is batch_norm_talu for NormKind::kBatch, and else norm_talu, which declares no mutation.
  template <bool is_batch>
  static std::tuple<Tensor, Tensor> forward(const Chain& chain, const OptionalTensor& running_mean,
                                            const OptionalTensor& running_var,
                                            const OptionalTensor& batches_tracked,
                                            std::optional<double> momentum, double eps,
                                            const OptionalTensor& moments) {
    TORCH_CHECK_VALUE(is_batch == (chain.kind() == NormKind::kBatch),
                      "batch statistics need batch_norm_talu, and all others norm_talu");
    const bool has_running_stats = is_defined(running_mean);
    const bool counts_batches = is_batch && is_defined(batches_tracked);
    TORCH_CHECK_VALUE(
        has_running_stats == is_defined(running_var) &&
            (is_batch || has_running_stats == (chain.kind() == NormKind::kRunning)),
        "running_mean and running_var must both be defined, or both be None in training");
    NormLauncher launcher(chain, /*reads_parameters=*/true);
    KernelParams& params = launcher.params;
    params.running_mean = get_running_statistic(launcher, running_mean, "running_mean");
    params.running_var = get_running_statistic(launcher, running_var, "running_var");
    TORCH_CHECK_VALUE(!is_batch || is_defined(moments) || params.geometry.per_channel() != 1,
                      "Expected more than 1 value per channel when training");
    TORCH_CHECK_VALUE(momentum || counts_batches || !is_batch || !has_running_stats,
                      "momentum=None needs num_batches_tracked");
    TORCH_CHECK_VALUE(!(eps < 0 || (is_batch && eps == 0)), "eps must be positive");
    params.cumulative = !momentum;
    params.momentum = momentum.value_or(0);
    params.eps = eps;
    if (is_defined(moments)) launcher.set_sync_buffer(*moments, "moments");
    Tensor stats = launcher.allocate_stats();
    if (counts_batches) set_batch_counter(launcher, *batches_tracked);
    const bool reduces = chain.is_training() && !is_defined(moments);
    return {launcher.run_forward(reduces ? kAllStages : kFinalize | kApply), std::move(stats)};
  }

  // The output again, from forward's stats.
  static Tensor elemt(const Chain& chain, const Tensor& stats) {
    NormLauncher launcher(chain);
    launcher.set_stats(stats);
    return launcher.run_forward(kApply);
  }

  static ChainGradients backward(const Chain& chain, const Tensor& grad_output,
                                 const Tensor& stats) {
    NormLauncher launcher(chain);
    launcher.set_stats(stats);
    return launcher.run_backward(grad_output);
  }

  // The three stages below leave room for a collective after each reduction.

  // Returns each channel's count, mean and M2.
  static Tensor reduce_moments(const Chain& chain) {
    check_batch_statistics(chain);
    NormLauncher launcher(chain, /*reads_parameters=*/true);
    Tensor moments = launcher.allocate_sync_buffer();
    launcher.run(launcher.get_unpooled_forward_op(), kReduce | kFinalize);
    return moments;
  }

  // Returns the sums, then the gradients of BatchNorm's output (None if it is `grad_output`), of
  // the weight, of the bias and, unless TaLU is first, of alpha and the input's bias.
  static ChainGradients backward_reduce(const Chain& chain, const Tensor& grad_output,
                                        const Tensor& stats) {
    check_batch_statistics(chain);
    NormLauncher launcher(chain);
    launcher.set_stats(stats);
    Tensor sums = launcher.allocate_sync_buffer();
    const Tensor grad_pre = launcher.run_backward_reduce(grad_output);
    return {std::move(sums),      grad_pre.defined() ? OptionalTensor(grad_pre) : std::nullopt,
            launcher.grad_weight, launcher.grad_bias,
            launcher.grad_alpha,  launcher.grad_input_bias};
  }

  // Returns the gradients of the input and, if TaLU is first, of alpha and the input's bias.
  static std::tuple<Tensor, OptionalTensor, OptionalTensor> backward_elemt(const Chain& chain,
                                                                           const Tensor& grad_pre,
                                                                           const Tensor& stats,
                                                                           const Tensor& sums) {
    check_batch_statistics(chain);
    const OptionalTensor no_residual;
    NormLauncher launcher(chain.with_inputs(chain.input, no_residual));
    launcher.set_stats(stats);
    launcher.set_sync_buffer(sums, "sums");
    launcher.set_input(launcher.get_grad_pre_operand(), grad_pre, "grad_pre");
    Tensor grad_input = launcher.allocate_output(kGradInput);
    launcher.run_backward_elemt();
    return {std::move(grad_input), launcher.grad_alpha, launcher.grad_input_bias};
  }

  // By pointer, so that operators with one signature share the dispatcher's wrappers.
  static void register_kernels(torch::Library& library) {
    constexpr auto kBatchForward = &forward<true>, kOtherForward = &forward<false>;
    library.impl("batch_norm_talu", &ChainOperator<kBatchForward>::call);
    library.impl("norm_talu", &ChainOperator<kOtherForward>::call);
    library.impl("norm_talu_elemt", &ChainOperator<elemt>::call);
    library.impl("norm_talu_backward", &ChainOperator<backward>::call);
    library.impl("batch_norm_stats", &ChainOperator<reduce_moments>::call);
    library.impl("batch_norm_backward_reduce", &ChainOperator<backward_reduce>::call);
    library.impl("batch_norm_backward_elemt", &ChainOperator<backward_elemt>::call);
  }

 private:
  static void check_batch_statistics(const Chain& chain) {
    TORCH_CHECK_VALUE(chain.kind() == NormKind::kBatch, "this stage needs batch statistics");
  }

  static ChannelArray get_running_statistic(NormLauncher& launcher, const OptionalTensor& statistic,
                                            const char* name) {
    if (!is_defined(statistic)) return {};
    TORCH_CHECK_VALUE(statistic->dim() == 1, name, " must be 1D");
    if (launcher.params.training) check_writable(*statistic, name);
    return launcher.get_channel_array(statistic, name);
  }

  static void set_batch_counter(NormLauncher& launcher, const Tensor& counter) {
    launcher.check_device(counter, "num_batches_tracked");
    check_writable(counter, "num_batches_tracked");
    TORCH_CHECK_VALUE(counter.numel() == 1, "num_batches_tracked must have one element");
    launcher.params.batches_tracked = counter.mutable_data_ptr<int64_t>();
    // As in nn.BatchNorm, the counter's version changes, and those of the statistics do not.
    counter.unsafeGetTensorImpl()->bump_version();
    // Every thread block then reads the counter, so the kernel must not write it.
    if (launcher.params.cumulative) counter.add_(1);
  }
};

}  // namespace talu::binding
