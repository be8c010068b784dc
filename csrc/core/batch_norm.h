// BatchNorm's arithmetic, which the ops of both orders share: statistics and gradients.
#pragma once

#include "core/functor.h"

namespace talu {

template <class Math>
struct BatchNorm : Functor {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

  // Loads the constants up to kScale, for a call that does not finalize them itself.
  static TALU_KERNEL_INLINE void load_forward_constants(const KernelParams& params, int64_t channel,
                                                        Scalar* constants) {
    const int64_t index = params.alpha.stride ? get_parameter_index(params, channel) : 0;
    constants[kAlpha] = load_channel<Math>(params.alpha, index, params.alpha_value);
    constants[kMeanHi] = stat_at(params, kMeanHiRow, channel);
    constants[kScale] = stat_at(params, kScaleRow, channel);
    constants[kBias] = stat_at(params, kBiasRow, channel);
  }

  static TALU_KERNEL_INLINE void load_backward_constants(const KernelParams& params,
                                                         int64_t channel, Scalar* constants) {
    load_forward_constants(params, channel, constants);
    constants[kMeanLo] = stat_at(params, kMeanLoRow, channel);
    constants[kInvStd] = stat_at(params, kInvStdRow, channel);
    constants[kGradScale] = constants[kGradBias] = 0;
  }

  // Until finalize_stats, kMeanHi is the shift of the shifted-data variance, and kScale the weight.
  static TALU_KERNEL_INLINE void prepare_stats(const KernelParams& params, int64_t channel,
                                               Scalar* constants) {
    if (!(params.stages & kFinalize)) return load_forward_constants(params, channel, constants);
    const bool has_values = params.stages & kReduce && params.geometry.size() > 0;
    const int64_t index = get_parameter_index(params, channel);
    constants[kAlpha] = load_channel<Math>(params.alpha, index, params.alpha_value);
    constants[kScale] = load_channel<Math>(params.weight, index, 1);
    constants[kBias] = load_channel<Math>(params.bias, index);
    constants[kMeanHi] = has_values ? sample_median(params, channel) : 0;
  }

  static TALU_KERNEL_INLINE Value normalize(const Value* constants, Value x) {
    return Math::fma(x - constants[kMeanHi], constants[kScale], constants[kBias]);
  }

  static TALU_KERNEL_INLINE void accumulate_stats(const Value* constants, Value x, Value* sums) {
    const Value centered = x - constants[kMeanHi];
    sums[0] += centered;
    sums[1] = Math::fma(centered, centered, sums[1]);
  }

  // `mean_offset` is a bias that the passes do not add to x, since it moves only the mean.
  static TALU_KERNEL_INLINE void finalize_stats(const KernelParams& params, int64_t channel,
                                                const double* totals, bool write_outputs,
                                                double mean_offset, Scalar* constants) {
    double count = double(params.geometry.per_channel()), mean, variance;
    if (params.stages & kReduce) {
      const double inv_count = count > 0 ? 1 / count : 0, centered_mean = totals[0] * inv_count;
      mean = constants[kMeanHi] + centered_mean;
      variance = totals[1] * inv_count - centered_mean * centered_mean;
      if (variance < 0) variance = 0;
      if (params.sync_buffer) {
        if (write_outputs) store_sync_buffer(params, channel, count, mean, variance * count);
        return;
      }
    } else if (params.sync_buffer) {
      count = sync_buffer_at(params, 0, channel);
      mean = sync_buffer_at(params, 1, channel);
      variance = count > 0 ? sync_buffer_at(params, 2, channel) / count : 0;
    } else {
      mean = load_channel<Math, double>(params.running_mean, channel) - mean_offset;
      variance = load_channel<Math, double>(params.running_var, channel, 1);
    }
    const double inv_std = Math::rsqrt(variance + params.eps), scale = constants[kScale] * inv_std;
    constants[kMeanHi] = Scalar(mean);
    const double mean_lo = mean - constants[kMeanHi];
    constants[kScale] = Scalar(scale);
    constants[kBias] = Scalar(constants[kBias] - mean_lo * scale);
    if (!write_outputs) return;
    stat_at(params, kMeanHiRow, channel) = constants[kMeanHi];
    stat_at(params, kMeanLoRow, channel) = Scalar(mean_lo);
    stat_at(params, kInvStdRow, channel) = Scalar(inv_std);
    stat_at(params, kScaleRow, channel) = constants[kScale];
    stat_at(params, kBiasRow, channel) = constants[kBias];
    if (params.training) update_running_stats(params, channel, count, mean + mean_offset, variance);
  }

  // `grad` is the gradient of normalize(x).
  static TALU_KERNEL_INLINE void accumulate_grads(const Value* constants, Value x, Value grad,
                                                  Value* sums) {
    sums[kGradSum] += grad;
    sums[kGradCenteredSum] = Math::fma(grad, x - constants[kMeanHi], sums[kGradCenteredSum]);
  }

  // Stores the gradients of the weight and the bias, and sets the constants of grad_through_stats.
  static TALU_KERNEL_INLINE void finalize_grads(const KernelParams& params, int64_t channel,
                                                const double* totals, bool write_outputs,
                                                Scalar* constants) {
    const double count =
        double(params.unpooled_count ? params.unpooled_count : params.geometry.per_channel());
    const double grad_bias = totals[kGradSum];
    const double grad_weight =
        (totals[kGradCenteredSum] - constants[kMeanLo] * grad_bias) * constants[kInvStd];
    if (write_outputs) {
      store_channel<Math>(params.grad_bias, channel, grad_bias);
      store_channel<Math>(params.grad_weight, channel, grad_weight);
      if (params.sync_buffer) store_sync_buffer(params, channel, count, grad_bias, grad_weight);
    }
    set_grad_constants(-constants[kScale] / count, grad_bias, grad_weight, constants);
  }

  // The same constants, from the sums that an earlier call left in the sync buffer.
  static TALU_KERNEL_INLINE void load_grad_constants(const KernelParams& params, int64_t channel,
                                                     Scalar* constants) {
    // A group's merged sums include each channel's scale.
    const double scale = params.parameter_count ? 1 : constants[kScale];
    set_grad_constants(-scale / sync_buffer_at(params, 0, channel),
                       sync_buffer_at(params, 1, channel), sync_buffer_at(params, 2, channel),
                       constants);
  }

  // The part of x's gradient that flows through the batch mean and variance.
  static TALU_KERNEL_INLINE Value grad_through_stats(const Value* constants, Value x) {
    return Math::fma(x - constants[kMeanHi], constants[kGradScale], constants[kGradBias]);
  }

  static TALU_KERNEL_INLINE Scalar& stat_at(const KernelParams& params, StatsRow row,
                                            int64_t channel) {
    return static_cast<Scalar*>(params.stats)[row * params.count_channels() + channel];
  }

 private:
  // In 32 bits, since a 64-bit division is slow on both devices.
  static TALU_KERNEL_INLINE int64_t get_parameter_index(const KernelParams& params,
                                                        int64_t channel) {
    return params.parameter_count ? uint32_t(channel) % uint32_t(params.parameter_count) : channel;
  }

  static TALU_KERNEL_INLINE void set_grad_constants(double coefficient, double grad_bias,
                                                    double grad_weight, Scalar* constants) {
    const double grad_scale = coefficient * grad_weight * constants[kInvStd];
    constants[kGradScale] = Scalar(grad_scale);
    constants[kGradBias] = Scalar(coefficient * grad_bias - grad_scale * constants[kMeanLo]);
  }

  static TALU_KERNEL_INLINE double& sync_buffer_at(const KernelParams& params, int row,
                                                   int64_t channel) {
    return params.sync_buffer[row * params.count_channels() + channel];
  }

  static TALU_KERNEL_INLINE void store_sync_buffer(const KernelParams& params, int64_t channel,
                                                   double count, double first, double second) {
    sync_buffer_at(params, 0, channel) = count;
    sync_buffer_at(params, 1, channel) = first;
    sync_buffer_at(params, 2, channel) = second;
  }

  // Shifting by a typical value avoids catastrophic cancellation when the mean is much larger than
  // the standard deviation. The median of five scattered elements is robust to outliers and
  // borders.
  static TALU_KERNEL_INLINE Scalar sample_median(const KernelParams& params, int64_t channel) {
    const auto [outer, channels, inner] = params.geometry;
    const ChannelArray input{params.operands[kInput], 1, Math::kDtype};
    const int64_t sample = params.sample_count > 1 ? uint32_t(channel) / uint32_t(channels) : 0;
    channel -= sample * channels;
    Scalar values[5];
    TALU_UNROLL
    for (int i = 0; i < 5; ++i) {
      const int64_t row = sample * outer + (outer * (113 + 199 * i) >> 10);
      const int64_t column = inner * ((331 + 421 * i) % 1024) >> 10;
      values[i] = load_channel<Math>(input, (row * channels + channel) * inner + column);
    }
    // The minimum and the maximum of four cannot be the median of five.
    const Scalar low = max(min(values[0], values[1]), min(values[2], values[3]));
    const Scalar high = min(max(values[0], values[1]), max(values[2], values[3]));
    return max(min(low, high), min(max(low, high), values[4]));
  }

  static TALU_KERNEL_INLINE Scalar min(Scalar a, Scalar b) { return a < b ? a : b; }
  static TALU_KERNEL_INLINE Scalar max(Scalar a, Scalar b) { return a > b ? a : b; }

  static TALU_KERNEL_INLINE void update_running_stats(const KernelParams& params, int64_t channel,
                                                      double count, double mean, double variance) {
    if (params.batches_tracked && !params.cumulative && channel == 0) ++*params.batches_tracked;
    if (!params.running_mean.data || count < 2) return;
    const double momentum =
        params.cumulative ? 1 / double(*params.batches_tracked) : params.momentum;
    const double old_mean = load_channel<Math, double>(params.running_mean, channel);
    const double old_variance = load_channel<Math, double>(params.running_var, channel);
    const double unbiased = variance * count / (count - 1);
    store_channel<Math>(params.running_mean, channel, (1 - momentum) * old_mean + momentum * mean);
    store_channel<Math>(params.running_var, channel,
                        (1 - momentum) * old_variance + momentum * unbiased);
  }
};

}  // namespace talu
