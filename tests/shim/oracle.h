// Every op as one float64 computation, which shares no code with the kernels.
#pragma once

#include <algorithm>
#include <cmath>

#include "arrays.h"

namespace talu::check {

inline constexpr double kEps = 1e-3, kMomentum = 0.25;

enum class Normalization { kNone, kBias, kAffine, kBatchStats, kRunningStats };
enum class Other { kNone, kAdded, kMultiplied };

// input + input_bias -> normalization -> + other -> TaLU -> * other, or with TaLU first.
struct Layer {
  Normalization normalization = Normalization::kNone;
  Other other = Other::kNone;
  bool shared_alpha = false, talu_first = false;

  bool has_stats() const { return normalization >= Normalization::kBatchStats; }
  bool is_training() const { return normalization == Normalization::kBatchStats; }
};

struct Inputs {
  Geometry geometry;
  Layer layer;
  Values input, other, grad, alpha, weight, bias, input_bias, running_mean, running_var;
};

// Each value with the magnitude of the terms that it was made from, which scales its tolerance.
struct Expected {
  Values values, magnitudes;

  explicit Expected(size_t size) : values(size), magnitudes(size) {}
  void add(size_t i, double term) { add(i, term, std::abs(term)); }
  void add(size_t i, double term, double magnitude) {
    values[i] += term;
    magnitudes[i] += magnitude;
  }
};

struct Oracle {
  Expected pre, output, grad_other, grad_input, grad_alpha, grad_weight, grad_bias, grad_input_bias,
      running_mean, running_var;
  // How much BatchNorm amplifies the relative error of a TaLU before it.
  double condition_number = 0;

  explicit Oracle(const Inputs& in)
      : pre(in.input.size()),
        output(pre),
        grad_other(pre),
        grad_input(pre),
        grad_alpha(in.alpha.size()),
        grad_weight(in.geometry.channels),
        grad_bias(grad_weight),
        grad_input_bias(grad_weight),
        running_mean(grad_weight),
        running_var(grad_weight) {
    for (int64_t channel = 0; channel < in.geometry.channels; ++channel) compute(in, channel);
  }

 private:
  void compute(const Inputs& in, int64_t channel) {
    using std::abs;
    const auto [outer, channels, inner] = in.geometry;
    const Layer layer = in.layer;
    std::vector<int64_t> indices;
    for (int64_t j = 0; j < outer * inner; ++j) {
      indices.push_back((j / inner * channels + channel) * inner + j % inner);
    }
    const size_t alpha_index = channel % in.alpha.size();
    const double count = double(indices.size()), alpha = in.alpha[alpha_index];
    const double input_bias = layer.has_stats() ? in.input_bias[channel] : 0;
    const auto talu = [&](double z) { return z > 0 ? z : alpha * std::tanh(z); };
    const auto slope = [&](double z) { return z > 0 ? 1 : alpha / std::pow(std::cosh(z), 2); };
    const auto get_norm_input = [&](int64_t i) {
      return layer.talu_first ? talu(in.input[i] + input_bias) : in.input[i] + input_bias;
    };

    double mean = layer.has_stats() ? in.running_mean[channel] : 0;
    double variance = in.running_var[channel];
    const double momentum = layer.is_training() && count > 1 ? kMomentum : 0;
    if (momentum > 0) {
      mean = variance = 0;
      for (int64_t i : indices) mean += get_norm_input(i) / count;
      for (int64_t i : indices) variance += std::pow(get_norm_input(i) - mean, 2) / count;
      running_mean.add(channel, momentum * mean, abs(mean) + std::sqrt(variance));
      running_var.add(channel, momentum * variance * count / (count - 1));
    }
    running_mean.add(channel, (1 - momentum) * in.running_mean[channel]);
    running_var.add(channel, (1 - momentum) * in.running_var[channel]);

    const bool scales = layer.normalization >= Normalization::kAffine;
    const double inv_std = layer.has_stats() ? 1 / std::sqrt(variance + kEps) : 1;
    const double weight = scales ? in.weight[channel] : 1, scale = weight * inv_std;
    const double bias = layer.normalization == Normalization::kNone ? 0 : in.bias[channel];
    // Sets `pre`, and returns the gradient of the pre-activation z with its magnitude.
    const auto backward_talu = [&](int64_t i, double z, double z_magnitude, double grad,
                                   double grad_magnitude) {
      pre.add(i, z, z_magnitude);
      if (z <= 0) grad_alpha.add(alpha_index, grad * std::tanh(z), grad_magnitude * z_magnitude);
      return std::pair(grad * slope(z), grad_magnitude * abs(slope(z)) * (1 + z_magnitude));
    };
    for (int64_t i : indices) {
      const double normal = (get_norm_input(i) - mean) * inv_std;
      const double added = layer.other == Other::kAdded ? in.other[i] : 0;
      const double factor = layer.other == Other::kMultiplied ? in.other[i] : 1;
      const double z = normal * weight + bias + added;
      const double magnitude = abs(normal * weight) + layer.has_stats() + abs(bias) + abs(added);
      std::pair grad(in.grad[i] * factor, abs(in.grad[i] * factor));
      if (layer.talu_first) {
        output.add(i, z, magnitude);
        condition_number = std::max(condition_number, (1 + abs(get_norm_input(i))) * inv_std);
      } else {
        output.add(i, talu(z) * factor, magnitude * (1 + abs(alpha)) * abs(factor));
        grad = backward_talu(i, z, magnitude, grad.first, grad.second);
      }
      if (layer.other == Other::kMultiplied) {
        grad_other.add(i, in.grad[i] * talu(z));
      } else {
        grad_other.add(i, grad.first, grad.second);
      }
      grad_input.add(i, scale * grad.first, abs(scale) * grad.second);
      grad_bias.add(channel, grad.first, grad.second);
      grad_weight.add(channel, grad.first * normal, grad.second * (1 + abs(normal)));
    }
    for (int64_t i : indices) {
      const double normal = (get_norm_input(i) - mean) * inv_std;
      if (layer.is_training()) {
        grad_input.add(
            i, -scale / count * (grad_bias.values[channel] + normal * grad_weight.values[channel]),
            abs(scale) / count * grad_weight.magnitudes[channel] * (1 + abs(normal)));
      }
      if (layer.talu_first) {
        std::tie(grad_input.values[i], grad_input.magnitudes[i]) =
            backward_talu(i, in.input[i] + input_bias, abs(in.input[i]) + abs(input_bias),
                          grad_input.values[i], grad_input.magnitudes[i]);
      }
      grad_input_bias.add(channel, grad_input.values[i], grad_input.magnitudes[i]);
    }
  }
};

}  // namespace talu::check
