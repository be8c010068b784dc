// The kernel launches of one call of a normalization operator.
#pragma once

#include <tuple>
#include <utility>

#include "core/group_norm.h"
#include "torch/ops/chain.h"
#include "torch/params_builder.h"

namespace talu::binding {

// Of the input, the residual, the weight, the bias, alpha and the input's bias.
using ChainGradients = std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                  OptionalTensor, OptionalTensor>;

// Only a call that finalizes the statistics reads the weight, the bias and the input's bias. Any
// other finds their values in `stats`, and takes just the shape and dtype of their gradients.
class NormLauncher : public KernelParamsBuilder {
  static constexpr int64_t kChannelDim = 1;

 public:
  explicit NormLauncher(const Chain& chain, bool reads_parameters = false)
      : KernelParamsBuilder(to_kernel_layout(chain), kChannelDim), chain_(chain) {
    const bool is_plain = !chain.is_talu_first() && !chain.has_pool();
    TORCH_CHECK_VALUE(is_plain || !chain.has_residual(),
                      "residual must be None with pooling, or with TaLU first");
    TORCH_CHECK_VALUE(!chain.has_pool() || (input().dim() == 4 && input().size(1) > 0 &&
                                            input().size(2) > 1 && input().size(3) > 1),
                      "pool needs a 4D input with at least one 2x2 window per sample");
    set_alpha(chain.alpha, chain.alpha_value);
    if (reads_parameters) {
      params.weight = get_channel_array(chain.weight, "weight");
      params.bias = get_channel_array(chain.bias, "bias");
      params.input_bias = get_channel_array(chain.input_bias, "input_bias");
    }
    for (const OptionalTensor* each : {&chain.weight, &chain.bias, &chain.input_bias}) {
      TORCH_CHECK_VALUE(!is_defined(*each) || (*each)->numel() == params.geometry.channels,
                        "a parameter must have one element per channel");
    }
    if (chain.has_residual()) set_input(kOther, *chain.residual, "residual");
    params.training = chain.is_training();
    if (chain.kind() != NormKind::kGroup) return;
    TORCH_CHECK_VALUE(is_plain && !is_defined(chain.input_bias),
                      "a group norm takes no input_bias, no pooling and no TaLU before it");
    split_samples();
  }

  void set_stats(const Tensor& stats) {
    params.stats = get_table_data(stats, count_stats_rows(), get_opmath_type(input()), "stats");
  }

  Tensor allocate_stats() {
    Tensor stats = allocate_table(count_stats_rows(), get_opmath_type(input()));
    params.stats = stats.mutable_data_ptr();
    return stats;
  }

  void set_sync_buffer(const Tensor& table, const char* name) {
    params.sync_buffer =
        static_cast<double*>(get_table_data(table, kSyncBufferRows, at::kDouble, name));
  }

  Tensor allocate_sync_buffer() {
    Tensor table = allocate_table(kSyncBufferRows, at::kDouble);
    params.sync_buffer = table.mutable_data_ptr<double>();
    return table;
  }

  OpKind get_unpooled_forward_op() const {
    if (chain_.is_talu_first()) return OpKind::kTaluNorm;
    return chain_.has_residual() ? OpKind::kNormAddTalu : OpKind::kNormTalu;
  }

  Tensor run_forward(unsigned stages) {
    if (!chain_.has_pool()) {
      Tensor output = allocate_output(kOutput);
      if (stages & kReduce && merges_groups()) {
        run_groups(get_unpooled_forward_op(), {});
      } else {
        run(get_unpooled_forward_op(), stages);
      }
      return output;
    }
    Tensor output = at::empty(get_pooled_sizes(), input().options(), get_memory_format());
    advise_huge_pages(output);
    if (stages != kApply) run(get_unpooled_forward_op(), stages & ~kApply);
    params.operands[kOutput] = output.mutable_data_ptr();
    params.sync_buffer = nullptr;
    run_pooled(chain_.is_talu_first() ? OpKind::kTaluNormPool : OpKind::kNormTaluPool, kApply);
    return output;
  }

  ChainGradients run_backward(const Tensor& grad_output) {
    if (!chain_.is_talu_first() && !chain_.has_pool()) {
      run_norm_first_backward(grad_output);
    } else if (backend().recomputes_argmax && chain_.has_pool() &&
               (params.training || chain_.is_talu_first()) && input().size(2) % 2 == 0 &&
               input().size(3) % 2 == 0) {
      run_recomputing_backward(grad_output);
    } else {
      const Tensor sums = params.training ? allocate_sync_buffer() : Tensor();
      const Tensor grad_pre = run_backward_reduce(grad_output);
      // Pooling has scattered its gradient to a new tensor, which the second stage overwrites.
      if (!chain_.has_pool()) {
        grad_input_ = allocate_output(kGradInput);
      } else {
        grad_input_ = grad_pre;
        params.operands[get_grad_pre_operand()] = params.operands[kGradInput];
      }
      if (params.training || chain_.is_talu_first()) run_backward_elemt();
    }
    return {std::move(grad_input_), std::move(grad_residual_), std::move(grad_weight),
            std::move(grad_bias),   std::move(grad_alpha),     std::move(grad_input_bias)};
  }

  // Sums the gradient of BatchNorm's output. Returns it, or an undefined tensor if it is
  // `grad_output` itself. In eval mode, BatchNorm -> TaLU -> pool returns the input's gradient.
  Tensor run_backward_reduce(const Tensor& grad_output) {
    start_backward(grad_output);
    constexpr unsigned kStages = kReduce | kFinalize;
    if (chain_.has_pool()) {
      Tensor grad_pre = allocate_output(kGradInput);
      for (const int64_t dim : {2, 3}) {
        if (input().size(dim) % 2) grad_pre.select(dim, -1).zero_();
      }
      run_pooled(chain_.is_talu_first() ? OpKind::kTaluNormPoolBackwardReduce
                                        : OpKind::kNormTaluPoolBackward,
                 kStages);
      return grad_pre;
    }
    if (chain_.is_talu_first()) {
      run(OpKind::kTaluNormBackwardReduce, kStages);
      return {};
    }
    Tensor grad_pre = allocate_output(kGradPre);
    run(chain_.has_residual() ? OpKind::kNormAddTaluBackward : OpKind::kNormTaluBackwardStoreGrad,
        kStages);
    return grad_pre;
  }

  // Fills kGradInput from the gradient of BatchNorm's output and the sums in the sync buffer.
  void run_backward_elemt() {
    if (chain_.is_talu_first()) {
      allocate_activation_grads();
      run(OpKind::kTaluNormBackwardElemt);
    } else {
      params.grad_alpha = {};  // The first stage has stored it.
      run(OpKind::kNormTaluBackwardStoreGrad, kFinalize | kApply);
    }
  }

  // The operand from which run_backward_elemt reads the gradient of BatchNorm's output.
  Operand get_grad_pre_operand() const { return chain_.is_talu_first() ? kGrad : kGradPre; }

  OptionalTensor grad_weight, grad_bias, grad_alpha, grad_input_bias;

 private:
  int64_t count_stats_rows() const { return chain_.is_talu_first() ? kStatsRows : kInputBiasRow; }

  // With one channel per group, as in InstanceNorm, each column of the sums is a whole group.
  bool merges_groups() const {
    return chain_.kind() == NormKind::kGroup && chain_.group_count != input().size(1);
  }

  // Makes each (sample, channel) a channel of the kernels.
  void split_samples() {
    const int64_t sample_count = input().size(0), channels = input().size(1);
    TORCH_CHECK_VALUE(chain_.group_count > 0 && channels % chain_.group_count == 0,
                      "num_groups must divide the channels");
    const int64_t column_count = sample_count * channels;
    TORCH_CHECK_VALUE(column_count <= UINT32_MAX,
                      "input must have under 2^32 (sample, channel) pairs");
    params.parameter_count = channels;
    const int64_t size = column_count ? input().numel() / column_count : 0;
    if (size == 0 && column_count != 1) {
      params.geometry = {0, column_count, 1};
    } else if (channels == 1 || params.geometry.inner == size) {
      params.geometry = {1, column_count, size};
    } else {
      params.geometry.outer /= sample_count;
      params.sample_count = sample_count;
    }
  }

  void run_groups(OpKind op, GroupParams groups) {
    groups.sample_count = input().size(0);
    groups.channels = input().size(1);
    groups.group_count = chain_.group_count;
    const Tensor tables = allocate_table(kSyncBufferRows * (1 + merges_groups()), at::kDouble);
    groups.sums = tables.mutable_data_ptr<double>();
    if (merges_groups() && groups.sums) groups.merged = groups.sums + tables.numel() / 2;
    params.op = op;
    if (groups.channels > 0) backend().run_groups(params, groups, input().get_device());
  }

  void run_group_backward(OpKind op) {
    GroupParams groups{};
    groups.is_backward = true;
    const int64_t row_bytes = params.count_channels() * c10::elementSize(get_opmath_type(input()));
    groups.scale = {static_cast<char*>(params.stats) + kScaleRow * row_bytes, 1,
                    params.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32};
    groups.grad_weight = std::exchange(params.grad_weight, {});
    groups.grad_bias = std::exchange(params.grad_bias, {});
    Tensor alpha_sums;
    if (params.grad_alpha.stride) {
      alpha_sums = allocate_table(1, at::kDouble);
      groups.alpha_sums = alpha_sums.const_data_ptr<double>();
      groups.grad_alpha =
          std::exchange(params.grad_alpha, {alpha_sums.mutable_data_ptr(), 1, Dtype::kFloat64});
    }
    run_groups(op, groups);
  }

  at::MemoryFormat get_memory_format() const { return chain_.input.suggest_memory_format(); }

  c10::SmallVector<int64_t, 4> get_pooled_sizes() const {
    return {input().size(0), input().size(1), input().size(2) / 2, input().size(3) / 2};
  }

  void allocate_activation_grads() {
    grad_alpha = allocate_grad(chain_.alpha, params.grad_alpha);
    grad_input_bias = allocate_grad(chain_.input_bias, params.grad_input_bias);
  }

  // Sets the gradient operand, and allocates the parameters' gradients that the first pass sums.
  void start_backward(const Tensor& grad_output) {
    if (chain_.has_pool()) {
      check_operand(grad_output, get_pooled_sizes(), "grad_output");
      params.operands[kGrad] = get_data(make_contiguous(grad_output, get_memory_format()));
    } else {
      set_input(kGrad, grad_output, "grad_output");
    }
    grad_weight = allocate_grad(chain_.weight, params.grad_weight);
    grad_bias = allocate_grad(chain_.bias, params.grad_bias);
    if (!chain_.is_talu_first()) allocate_activation_grads();
  }

  void run_norm_first_backward(const Tensor& grad_output) {
    start_backward(grad_output);
    grad_input_ = allocate_output(kGradInput);
    OpKind op = params.training ? OpKind::kNormTaluBackward : OpKind::kFrozenNormTaluBackward;
    if (chain_.has_residual()) {
      grad_residual_ = allocate_output(kGradPre);
      op = params.training ? OpKind::kNormAddTaluBackward : OpKind::kFrozenNormAddTaluBackward;
    }
    chain_.kind() == NormKind::kGroup ? run_group_backward(op) : run(op);
  }

  // Both passes find each window's maximum, which saves writing and reading a scattered gradient.
  void run_recomputing_backward(const Tensor& grad_output) {
    start_backward(grad_output);
    grad_input_ = allocate_output(kGradInput);
    params.scatter = false;
    if (!chain_.is_talu_first()) return run_pooled(OpKind::kNormTaluPoolBackward, kAllStages);
    const Tensor sums = params.training ? allocate_sync_buffer() : Tensor();
    run_pooled(OpKind::kTaluNormPoolBackwardReduce, kReduce | kFinalize);
    allocate_activation_grads();
    run_pooled(OpKind::kTaluNormPoolBackwardElemt, kAllStages);
  }

  // Runs a pooling op on the output's geometry. See the diagram at Gap.
  void run_pooled(OpKind op, unsigned stages) const {
    const int64_t height = input().size(2), width = input().size(3);
    const int64_t pooled_height = height / 2, pooled_width = width / 2;
    const int64_t pixel_stride = input().is_contiguous() ? 1 : input().size(1);
    KernelParams pooled = params;
    pooled.op = op;
    pooled.stages = stages;
    pooled.unpooled_count = params.geometry.per_channel();
    if (input().numel() > 0) {
      // The pixels are part of `outer` in NHWC, and of `inner` in NCHW.
      int64_t& extent = pixel_stride > 1 ? pooled.geometry.outer : pooled.geometry.inner;
      extent = extent / (height * width) * pooled_height * pooled_width;
    }
    const int64_t row_run = pixel_stride * pooled_width;
    pooled.gaps[0] = {pixel_stride, pixel_stride};
    pooled.gaps[1] = {row_run, 2 * pixel_stride * (width - pooled_width)};
    pooled.gaps[2] = {row_run * pooled_height, pixel_stride * width * (height % 2)};
    for (const Operand first : {kInput, kGradInput}) {
      if (!params.operands[first]) continue;
      for (int i = 1; i < kWindowSize; ++i) {
        const int64_t offset = (i / 2 * width + i % 2) * pixel_stride * input().element_size();
        pooled.operands[first + i] = static_cast<char*>(params.operands[first]) + offset;
      }
    }
    backend().run(pooled, input().get_device());
  }

  const Chain chain_;
  Tensor grad_input_;
  OptionalTensor grad_residual_;
};

}  // namespace talu::binding
