// Every op as one float64 computation, which shares no code with the kernels.
#pragma once

#include <algorithm>
#include <cmath>

#include "arrays.h"

namespace talu::check {

inline constexpr double kEps = 1e-3, kMomentum = 0.25;

enum class Normalization { kNone, kBias, kAffine, kBatchStats, kRunningStats, kGroupStats };
enum class Other { kNone, kAdded, kMultiplied };

// input + input_bias -> normalization -> + other -> TaLU -> * other, or with TaLU first.
struct Layer {
  Normalization normalization = Normalization::kNone;
  Other other = Other::kNone;
  bool shared_alpha = false, talu_first = false;
  int64_t sample_count = 1, group_count = 0;  // For kGroupStats. The samples divide `outer`.

  bool has_stats() const { return normalization >= Normalization::kBatchStats; }
  bool is_training() const { return has_stats() && normalization != Normalization::kRunningStats; }
  bool has_groups() const { return normalization == Normalization::kGroupStats; }
  bool has_input_bias() const { return has_stats() && !has_groups(); }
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
    const int64_t channels = in.geometry.channels;
    const int64_t group_size = in.layer.has_groups() ? channels / in.layer.group_count : 1;
    for (int64_t sample = 0; sample < in.layer.sample_count; ++sample) {
      for (int64_t channel = 0; channel < channels; channel += group_size) {
        compute(in, sample, channel, group_size);
      }
    }
  }

 private:
  // Computes the elements that share their statistics.
  void compute(const Inputs& in, int64_t sample, int64_t first_channel, int64_t group_size) {
    using std::abs;
    const auto [outer, channels, inner] = in.geometry;
    const Layer layer = in.layer;
    struct Element {
      int64_t index, channel;
      double alpha, input, norm_input;
    };
    const auto talu = [](double z, double alpha) { return z > 0 ? z : alpha * std::tanh(z); };
    std::vector<Element> elements;
    const int64_t rows = outer / layer.sample_count;
    for (int64_t channel = first_channel; channel < first_channel + group_size; ++channel) {
      const double alpha = in.alpha[channel % in.alpha.size()];
      for (int64_t j = sample * rows * inner; j < (sample + 1) * rows * inner; ++j) {
        const int64_t i = (j / inner * channels + channel) * inner + j % inner;
        const double x = in.input[i] + (layer.has_input_bias() ? in.input_bias[channel] : 0);
        elements.push_back({i, channel, alpha, x, layer.talu_first ? talu(x, alpha) : x});
      }
    }
    const double count = double(elements.size());

    double mean = layer.has_stats() ? in.running_mean[first_channel] : 0;
    double variance = in.running_var[first_channel];
    if (layer.is_training()) {
      mean = variance = 0;
      for (const Element& element : elements) mean += element.norm_input / count;
      for (const Element& element : elements)
        variance += std::pow(element.norm_input - mean, 2) / count;
    }
    if (!layer.has_groups()) update_running_stats(in, first_channel, count, mean, variance);

    const bool scales = layer.normalization >= Normalization::kAffine;
    const double inv_std = layer.has_stats() ? 1 / std::sqrt(variance + kEps) : 1;
    // Sets `pre`, and returns the gradient of the pre-activation z with its magnitude.
    const auto backward_talu = [&](const Element& element, double z, double z_magnitude,
                                   double grad, double grad_magnitude) {
      const double slope = z > 0 ? 1 : element.alpha / std::pow(std::cosh(z), 2);
      pre.add(element.index, z, z_magnitude);
      if (z <= 0) {
        grad_alpha.add(element.channel % in.alpha.size(), grad * std::tanh(z),
                       grad_magnitude * z_magnitude);
      }
      return std::pair(grad * slope, grad_magnitude * abs(slope) * (1 + z_magnitude));
    };
    // The sums of the normalized input's gradient: plain, and times the normalized input.
    Expected sums(2);
    for (const Element& element : elements) {
      const int64_t i = element.index, channel = element.channel;
      const double weight = scales ? in.weight[channel] : 1, scale = weight * inv_std;
      const double bias = layer.normalization == Normalization::kNone ? 0 : in.bias[channel];
      const double normal = (element.norm_input - mean) * inv_std;
      const double added = layer.other == Other::kAdded ? in.other[i] : 0;
      const double factor = layer.other == Other::kMultiplied ? in.other[i] : 1;
      const double z = normal * weight + bias + added;
      const double magnitude = abs(normal * weight) + layer.has_stats() + abs(bias) + abs(added);
      std::pair grad(in.grad[i] * factor, abs(in.grad[i] * factor));
      if (layer.talu_first) {
        output.add(i, z, magnitude);
        condition_number = std::max(condition_number, (1 + abs(element.norm_input)) * inv_std);
      } else {
        output.add(i, talu(z, element.alpha) * factor,
                   magnitude * (1 + abs(element.alpha)) * abs(factor));
        grad = backward_talu(element, z, magnitude, grad.first, grad.second);
      }
      if (layer.other == Other::kMultiplied) {
        grad_other.add(i, in.grad[i] * talu(z, element.alpha));
      } else {
        grad_other.add(i, grad.first, grad.second);
      }
      grad_input.add(i, scale * grad.first, abs(scale) * grad.second);
      grad_bias.add(channel, grad.first, grad.second);
      grad_weight.add(channel, grad.first * normal, grad.second * (1 + abs(normal)));
      sums.add(0, weight * grad.first);
      sums.add(1, weight * grad.first * normal, abs(weight) * grad.second * (1 + abs(normal)));
    }
    for (const Element& element : elements) {
      const int64_t i = element.index;
      const double normal = (element.norm_input - mean) * inv_std;
      if (layer.is_training()) {
        grad_input.add(i, -inv_std / count * (sums.values[0] + normal * sums.values[1]),
                       inv_std / count * sums.magnitudes[1] * (1 + abs(normal)));
      }
      if (layer.talu_first) {
        std::tie(grad_input.values[i], grad_input.magnitudes[i]) = backward_talu(
            element, element.input, abs(in.input[i]) + abs(in.input_bias[element.channel]),
            grad_input.values[i], grad_input.magnitudes[i]);
      }
      grad_input_bias.add(element.channel, grad_input.values[i], grad_input.magnitudes[i]);
    }
  }

  void update_running_stats(const Inputs& in, int64_t channel, double count, double mean,
                            double variance) {
    const double momentum = in.layer.is_training() && count > 1 ? kMomentum : 0;
    if (momentum > 0) {
      running_mean.add(channel, momentum * mean, std::abs(mean) + std::sqrt(variance));
      running_var.add(channel, momentum * variance * count / (count - 1));
    }
    running_mean.add(channel, (1 - momentum) * in.running_mean[channel]);
    running_var.add(channel, (1 - momentum) * in.running_var[channel]);
  }
};

}  // namespace talu::check
