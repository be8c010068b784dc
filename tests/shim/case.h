// One layer on random inputs: its arrays, its float64 results, and the comparison between them.
#pragma once

#include <cstdio>
#include <random>

#include "oracle.h"

namespace talu::check {

inline int check_count = 0, failure_count = 0;

// The operands start `offset` elements past an aligned address.
struct Shape {
  Geometry geometry;
  int offset = 0;
};

template <class Stored>
Values draw_uniform(int64_t count, double low, double high) {
  static std::mt19937 generator;
  Values values(count);
  for (double& value : values) {
    Stored stored;
    encode(std::uniform_real_distribution(low, high)(generator), stored);
    value = decode(stored);
  }
  return values;
}

template <class T, class Scalar = OpMathType<T>>
Inputs draw_inputs(Geometry geometry, Layer layer) {
  const int64_t size = geometry.size(), channels = geometry.channels;
  Inputs in{geometry,
            layer,
            draw_uniform<T>(size, -4, 3),
            draw_uniform<T>(size, -1, 1),
            draw_uniform<T>(size, -1, 2),
            draw_uniform<Scalar>(layer.shared_alpha ? 1 : channels, -1, 2),
            draw_uniform<Scalar>(channels, -2, 2),
            draw_uniform<Scalar>(channels, -1, 1),
            draw_uniform<Scalar>(channels, -1, 1),
            draw_uniform<Scalar>(channels, -1, 1),
            draw_uniform<Scalar>(channels, 0.5, 2)};
  // The derivative is discontinuous at 0, so an element within rounding of it gets no gradient.
  const Oracle oracle(in);
  for (int64_t i = 0; i < size; ++i) {
    if (!layer.talu_first && std::abs(oracle.pre.values[i]) < 1e-4) in.grad[i] = 0;
  }
  return in;
}

inline Values make_nans(size_t count) { return Values(count, NAN); }

// The arrays of one call, with its outputs filled with NaN, and its KernelParams.
template <class T>
struct Call {
  using Scalar = OpMathType<T>;
  const Inputs& in;
  const Oracle& expected;
  const int offset;
  const size_t size = in.input.size(), channels = in.weight.size();
  const size_t columns = in.layer.sample_count * channels;
  const Array<T> input{in.input, offset}, other{in.other}, grad{in.grad};
  const Array<T> output{make_nans(size), offset}, grad_other{make_nans(size)},
      grad_input{make_nans(size)};
  const Array<Scalar> alpha{in.alpha}, weight{in.weight}, bias{in.bias}, input_bias{in.input_bias},
      running_mean{in.running_mean}, running_var{in.running_var};
  const Array<Scalar> grad_alpha{make_nans(in.alpha.size())}, grad_weight{make_nans(channels)},
      grad_bias{make_nans(channels)}, grad_input_bias{make_nans(channels)},
      stats{make_nans(kStatsRows * columns)};
  const Array<double> sync_buffer{make_nans(kSyncBufferRows * columns)};

  KernelParams make_params(OpKind op, unsigned stages = kAllStages) const {
    KernelParams params{op, kDtypeFor<T>, in.geometry, stages};
    params.operands[kInput] = input.data();
    params.operands[kOther] = other.data();
    params.operands[kGrad] = grad.data();
    params.operands[kOutput] = output.data();
    params.operands[kGradOther] = grad_other.data();
    params.operands[kGradInput] = grad_input.data();
    params.alpha = alpha.as_channel_array();
    params.weight = weight.as_channel_array();
    params.bias = bias.as_channel_array();
    params.stats = stats.data();
    if (!in.layer.has_stats()) return params;
    params.training = in.layer.is_training();
    params.eps = kEps;
    if (in.layer.has_groups()) return split_samples(params);
    params.input_bias = input_bias.as_channel_array();
    params.running_mean = running_mean.as_channel_array();
    params.running_var = running_var.as_channel_array();
    params.momentum = kMomentum;
    return params;
  }

  // Makes each (sample, channel) a channel of the kernels.
  KernelParams split_samples(KernelParams params) const {
    params.parameter_count = channels;
    params.geometry.outer /= in.layer.sample_count;
    if (params.geometry.outer == 1) {
      params.geometry.channels = columns;
    } else {
      params.sample_count = in.layer.sample_count;
    }
    return params;
  }

  KernelParams make_backward_params(OpKind op, unsigned stages = kAllStages) const {
    KernelParams params = make_params(op, stages);
    params.grad_alpha = grad_alpha.as_channel_array();
    params.grad_weight = grad_weight.as_channel_array();
    params.grad_bias = grad_bias.as_channel_array();
    if (!in.layer.has_groups()) params.grad_input_bias = grad_input_bias.as_channel_array();
    return params;
  }

  void compare_running_stats() const {
    compare("running_mean", running_mean, expected.running_mean);
    compare("running_var", running_var, expected.running_var);
  }

  void compare_gradients() const {
    const Normalization normalization = in.layer.normalization;
    compare("grad_input", grad_input, expected.grad_input);
    compare("grad_alpha", grad_alpha, expected.grad_alpha);
    if (normalization >= Normalization::kBias) compare("grad_bias", grad_bias, expected.grad_bias);
    if (normalization < Normalization::kAffine) return;
    compare("grad_weight", grad_weight, expected.grad_weight);
    if (!in.layer.has_groups())
      compare("grad_input_bias", grad_input_bias, expected.grad_input_bias);
    if (in.layer.other == Other::kAdded) compare("grad_residual", grad_other, expected.grad_other);
  }

  template <class Stored>
  void compare(const char* name, const Array<Stored>& array, const Expected& reference) const {
    constexpr double kStorageError[] = {1e-13, 2e-6, 0x1p-10, 0x1p-7};
    // Of a TaLU that is never stored. It is as accurate as an output of dtype T must be.
    constexpr double kActivationError[] = {1e-14, 5e-7, 0x1p-14, 0x1p-11};
    const double relative = kStorageError[int(kDtypeFor<Stored>)] +
                            kActivationError[int(kDtypeFor<T>)] * expected.condition_number;
    // The error of a float16 denormal is absolute.
    const double absolute = kDtypeFor<Stored> == Dtype::kFloat16 ? 0x1p-20 : 0;
    const Values actual = array.read();
    bool close = actual.size() == reference.values.size();
    for (size_t i = 0; i < actual.size() && close; ++i) {
      close = std::abs(actual[i] - reference.values[i]) <=
              relative * reference.magnitudes[i] + absolute;
      if (!close) std::printf("[%zu] is %.17g, not %.17g: ", i, actual[i], reference.values[i]);
    }
    record(name, close);
  }

  void record(const char* name, bool passed) const {
    ++check_count;
    if (passed) return;
    ++failure_count;
    const auto [outer, channels, inner] = in.geometry;
    std::printf("wrong %s: dtype %d, [%ld, %ld, %ld] + %d, normalization %d, other %d, first %d\n",
                name, int(kDtypeFor<T>), long(outer), long(channels), long(inner), offset,
                int(in.layer.normalization), int(in.layer.other), in.layer.talu_first);
  }
};

}  // namespace talu::check
