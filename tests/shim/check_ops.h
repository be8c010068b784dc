// Runs every op against float64 on a backend, calling it as the binding does. `Backend` has
// run, run_groups and kRecomputesArgmax: whether it has pooling's route without a scatter.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "case.h"
#include "core/group_norm.h"

namespace talu::check {

inline constexpr Shape kShapes[] = {
    {{1, 1, 0}},      {{1, 1, 3}},      {{1, 1, 8}},    {{1, 1, 1031}},  {{1, 1, 20003}},
    {{1, 1, 517}, 1}, {{1, 1, 260}, 4}, {{0, 3, 1}},    {{0, 8, 1}},     {{2, 70, 1}},
    {{701, 3, 1}},    {{5, 8, 1}},      {{900, 16, 1}}, {{90, 72, 1}},   {{3, 264, 1}},
    {{40, 8, 1}, 1},  {{9, 5, 49}},     {{30, 2, 196}}, {{23, 3, 256}},  {{4, 13, 64}},
    {{1, 3, 2048}},   {{3, 37, 2}},     {{2, 2, 4000}}, {{6, 3, 16}, 2}, {{68, 58, 1}},
    {{400, 3, 1}},    {{12, 16, 49}},   {{16, 3, 5}},   {{5, 8, 169}},   {{9, 24, 3}},
    {{24, 67, 1}},    {{136, 70, 1}},   {{16, 23, 5}},
};

// The geometry covers all the samples.
struct GroupShape {
  Geometry geometry;
  int64_t sample_count, group_count;
};

// Contiguous, then channels-last, then with the channels between two other dimensions.
inline constexpr GroupShape kGroupShapes[] = {
    {{3, 6, 49}, 3, 2},   {{2, 8, 64}, 2, 8},   {{2, 4, 256}, 2, 1},   {{1, 2, 2000}, 1, 1},
    {{35, 2, 16}, 35, 1}, {{2, 40, 1}, 2, 1},

    {{27, 16, 1}, 3, 4},  {{240, 8, 1}, 2, 8},  {{500, 16, 1}, 2, 16}, {{40, 16, 1}, 2, 16},
    {{500, 16, 1}, 2, 2}, {{48, 6, 1}, 3, 3},   {{24, 70, 1}, 2, 2},   {{24, 70, 1}, 3, 70},
    {{15, 10, 1}, 3, 5},  {{10, 136, 1}, 2, 4},

    {{6, 4, 32}, 3, 2},   {{4, 8, 169}, 2, 8},
};

struct Image {
  int64_t batch, channels, height, width;
};

inline constexpr Image kImages[] = {
    {2, 3, 2, 2},  {5, 8, 6, 16},  {3, 12, 7, 8},  {2, 4, 8, 7},   {2, 1, 9, 5},   {3, 1, 4, 24},
    {2, 72, 4, 6}, {9, 2, 24, 32}, {4, 2, 12, 14}, {2, 192, 8, 8}, {6, 8, 12, 12}, {6, 2, 16, 16},
    {2, 8, 4, 4},  {3, 3, 5, 6},   {2, 2, 28, 28}, {5, 70, 2, 2},
};

template <class T, class Backend>
class Checker {
 public:
  explicit Checker(Backend& backend) : backend_(backend) {}

  void check_single_pass_ops(Shape shape) {
    using enum Normalization;
    check_pointwise(shape, {kNone, Other::kNone});
    check_pointwise(shape, {kNone, Other::kAdded});
    check_pointwise(shape, {kBias, Other::kNone, true});
    check_gated(shape, shape.geometry.outer % 2);
    for (const bool adds : {false, true}) {
      check_norm(shape, {adds ? kAffine : kRunningStats, Other::kNone, adds}, false);
      check_norm(shape, {adds ? kRunningStats : kAffine, Other::kAdded, adds}, false);
      check_norm(shape, {kBatchStats, Other(adds), !adds}, true);
    }
    check_norm(shape, {kRunningStats, Other::kNone, false, true}, false);
  }

  // The ops whose launch depends on the device's capabilities.
  void check_two_pass_ops(Shape shape) {
    check_norm(shape, {Normalization::kBatchStats, Other::kNone, true}, false);
    check_norm(shape, {Normalization::kBatchStats, Other::kAdded, false}, false);
    check_norm(shape, {Normalization::kBatchStats, Other::kNone, true, true}, false);
  }

  void check_group_norm_ops(GroupShape shape) {
    for (const bool adds : {false, true}) {
      check_group_norm(shape.geometry,
                       {Normalization::kGroupStats, Other(adds), adds == shape.sample_count % 2,
                        false, shape.sample_count, shape.group_count});
    }
  }

  void check_pooling_ops(Image image) {
    using enum Normalization;
    const bool is_even = image.height % 2 == 0 && image.width % 2 == 0;
    for (const bool channels_last : {false, true}) {
      check_pooling(image, channels_last, {kAffine, Other::kNone, channels_last}, true);
      for (const bool talu_first : {false, true}) {
        check_pooling(image, channels_last, {kRunningStats, Other::kNone, false, talu_first}, true);
        const Layer training{kBatchStats, Other::kNone, !channels_last, talu_first};
        check_pooling(image, channels_last, training, true);
        if (Backend::kRecomputesArgmax && is_even) {
          check_pooling(image, channels_last, training, false);
        }
      }
    }
  }

 private:
  using enum OpKind;

  void check_pointwise(Shape shape, Layer layer) {
    const Inputs in = draw_inputs<T>(shape.geometry, layer);
    const Oracle expected(in);
    const bool bias = layer.normalization == Normalization::kBias;
    const bool adds = layer.other == Other::kAdded;
    const Call<T> call{in, expected, shape.offset};
    backend_.run(call.make_params(bias ? kBiasTalu : adds ? kAddTalu : kTalu));
    call.compare("output", call.output, expected.output);
    backend_.run(call.make_backward_params(bias   ? kBiasTaluBackward
                                           : adds ? kAddTaluBackward
                                                  : kTaluBackward));
    call.compare_gradients();
    if (bias || adds) return;

    const Call<T> both{in, expected, shape.offset};
    backend_.run(both.make_backward_params(kForwardBackward));
    both.compare("output", both.output, expected.output);
    both.compare_gradients();

    const Call<T> other{in, expected, shape.offset};
    backend_.run(other.make_params(kTaluBackward, kReduce));
    other.compare("grad_input", other.grad_input, expected.grad_input);
    KernelParams in_place = other.make_params(kTaluSaveInput);
    in_place.operands[kOutput] = other.input.data();
    in_place.operands[kSaved] = other.output.data();
    backend_.run(in_place);
    other.compare("overwritten input", other.input, expected.output);
    other.record("saved input", other.output.read() == in.input);
  }

  // The gate and the other factor are the halves of each row of one array.
  void check_gated(Shape shape, bool shared_alpha) {
    const Inputs in =
        draw_inputs<T>(shape.geometry, {Normalization::kNone, Other::kMultiplied, shared_alpha});
    const Oracle expected(in);
    const Call<T> call{in, expected, shape.offset};
    const int64_t run = std::max<int64_t>(shape.geometry.channels * shape.geometry.inner, 1);
    Values rows(2 * call.size + 1);
    for (size_t i = 0; i < call.size; ++i) {
      rows[i + i / run * run] = in.input[i];
      rows[i + i / run * run + run] = in.other[i];
    }
    const Array<T> packed(rows, shape.offset);
    for (KernelParams params :
         {call.make_params(kGatedTalu), call.make_backward_params(kGatedTaluBackward)}) {
      params.operands[kInput] = packed.data();
      params.operands[kOther] = packed.data() + (call.size ? run : 0);
      params.gaps[0] = {run, run};
      backend_.run(params);
    }
    call.compare("output", call.output, expected.output);
    call.compare("grad_up", call.grad_other, expected.grad_other);
    call.compare_gradients();
  }

  // With `staged`, as a synchronizing BatchNorm runs: in two calls around the sync buffer.
  void check_norm(Shape shape, Layer layer, bool staged) {
    const Inputs in = draw_inputs<T>(shape.geometry, layer);
    const Oracle expected(in);
    const Call<T> call{in, expected, shape.offset};
    const auto run = [&](KernelParams params) {
      staged ? run_in_stages(call, params) : backend_.run(params);
    };
    const bool adds = layer.other == Other::kAdded, training = layer.is_training();
    const OpKind forward = layer.talu_first ? kTaluNorm : adds ? kNormAddTalu : kNormTalu;
    run(call.make_params(forward, get_stats_stages(layer) | kApply));
    call.compare("output", call.output, expected.output);
    call.compare_running_stats();
    KernelParams recompute = call.make_params(forward, kApply);
    recompute.operands[kOutput] = call.grad_input.data();
    backend_.run(recompute);
    call.record("recomputed output", call.grad_input.read() == call.output.read());

    if (layer.talu_first) {
      backend_.run(make_reduce_params(call, kTaluNormBackwardReduce));
      backend_.run(make_elemt_params(call, kTaluNormBackwardElemt));
    } else if (training) {
      run(call.make_backward_params(adds     ? kNormAddTaluBackward
                                    : staged ? kNormTaluBackwardStoreGrad
                                             : kNormTaluBackward));
    } else {
      backend_.run(
          call.make_backward_params(adds ? kFrozenNormAddTaluBackward : kFrozenNormTaluBackward));
    }
    call.compare_gradients();
  }

  // With one channel per group, each pass is one call.
  void check_group_norm(Geometry geometry, Layer layer) {
    const Inputs in = draw_inputs<T>(geometry, layer);
    const Oracle expected(in);
    const Call<T> call{in, expected, 0};
    const Array<double> merged(make_nans(kSyncBufferRows * call.columns)),
        alpha_sums(make_nans(call.columns));
    const bool adds = layer.other == Other::kAdded, merges = layer.group_count < geometry.channels;
    GroupParams groups{layer.sample_count, geometry.channels, layer.group_count,
                       call.sync_buffer.data(), merges ? merged.data() : nullptr};
    backend_.run_groups(call.make_params(adds ? kNormAddTalu : kNormTalu), groups);
    call.compare("output", call.output, expected.output);

    KernelParams params =
        call.make_backward_params(adds ? kNormAddTaluBackward : kNormTaluBackward);
    groups.is_backward = true;
    groups.scale = {call.stats.data() + kScaleRow * call.columns, 1, kDtypeFor<OpMathType<T>>};
    groups.grad_weight = std::exchange(params.grad_weight, {});
    groups.grad_bias = std::exchange(params.grad_bias, {});
    if (!layer.shared_alpha) {
      groups.alpha_sums = alpha_sums.data();
      groups.grad_alpha = std::exchange(params.grad_alpha, alpha_sums.as_channel_array());
    }
    backend_.run_groups(params, groups);
    call.compare_gradients();
  }

  void check_pooling(Image image, bool channels_last, Layer layer, bool scatter) {
    const auto [batch, channels, height, width] = image;
    const auto make_geometry = [&](int64_t plane) {
      if (image.channels == 1) return Geometry{1, 1, image.batch * plane};
      return channels_last ? Geometry{image.batch * plane, image.channels, 1}
                           : Geometry{image.batch, image.channels, plane};
    };
    const Geometry pooled = make_geometry(height / 2 * (width / 2));
    const int64_t step = channels_last ? channels : 1;
    const int64_t window[kWindowSize] = {0, step, step * width, step * width + step};

    Inputs in = draw_inputs<T>(make_geometry(height * width), layer);
    const Expected unpooled = Oracle(in).output;
    const Values drawn_grad = std::exchange(in.grad, Values(in.grad.size()));
    Expected output(pooled.size());
    Values grad(pooled.size());
    for (int64_t i = 0; i < pooled.size(); ++i) {
      const int64_t column = i / step % (width / 2), row = i / step / (width / 2) % (height / 2);
      const int64_t image_index = i / step / (width / 2) / (height / 2);
      const int64_t first =
          ((image_index * height + 2 * row) * width + 2 * column) * step + i % step;
      std::vector<int64_t> order;
      for (const int64_t offset : window) order.push_back(first + offset);
      std::ranges::sort(order, std::greater(), [&](int64_t j) { return unpooled.values[j]; });
      const double max = unpooled.values[order[0]];
      const double magnitude = unpooled.magnitudes[order[0]] + unpooled.magnitudes[order[1]];
      output.add(i, max, magnitude);
      // Where rounding could select another element, the window gets no gradient.
      const bool is_clear = max - unpooled.values[order[1]] > 0x1p-6 * magnitude;
      grad[i] = in.grad[order[0]] = is_clear ? drawn_grad[order[0]] : 0;
    }
    const Oracle expected(in);
    const Call<T> call{in, expected, 0};
    const Array<T> pooled_output(make_nans(pooled.size())), pooled_grad(grad);
    const auto run_pooled = [&](KernelParams params) {
      params.unpooled_count = params.geometry.per_channel();
      params.geometry = pooled;
      for (int i = 0; i < kWindowSize; ++i) {
        params.operands[kInput + i] = call.input.data() + window[i];
        params.operands[kGradInput + i] = call.grad_input.data() + window[i];
      }
      params.operands[kOutput] = pooled_output.data();
      params.operands[kGrad] = pooled_grad.data();
      const int64_t columns = image.width / 2, rows = image.height / 2;
      params.gaps[0] = {step, step};
      params.gaps[1] = {step * columns, step * 2 * (image.width - columns)};
      params.gaps[2] = {step * columns * rows, step * image.width * (image.height % 2)};
      params.scatter = scatter;
      backend_.run(params);
    };

    backend_.run(
        call.make_params(layer.talu_first ? kTaluNorm : kNormTalu, get_stats_stages(layer)));
    run_pooled(call.make_params(layer.talu_first ? kTaluNormPool : kNormTaluPool, kApply));
    call.compare("pooled output", pooled_output, output);
    call.compare_running_stats();

    if (height % 2 || width % 2) call.grad_input.write(Values(call.size));
    if (layer.talu_first) {
      run_pooled(make_reduce_params(call, kTaluNormPoolBackwardReduce));
      KernelParams elemt =
          make_elemt_params(call, scatter ? kTaluNormBackwardElemt : kTaluNormPoolBackwardElemt);
      elemt.operands[kGrad] = call.grad_input.data();
      scatter ? backend_.run(elemt) : run_pooled(elemt);
    } else {
      KernelParams first = call.make_backward_params(kNormTaluPoolBackward,
                                                     scatter ? kReduce | kFinalize : kAllStages);
      KernelParams second = call.make_params(kNormTaluBackwardStoreGrad, kFinalize | kApply);
      first.sync_buffer = second.sync_buffer = call.sync_buffer.data();
      second.operands[kGradPre] = call.grad_input.data();
      run_pooled(first);
      if (scatter && layer.is_training()) backend_.run(second);
    }
    call.compare_gradients();
  }

  static unsigned get_stats_stages(Layer layer) {
    return (layer.is_training() ? kReduce : 0u) | kFinalize;
  }

  static KernelParams make_reduce_params(const Call<T>& call, OpKind op) {
    KernelParams params = call.make_backward_params(op);
    params.grad_alpha = {};
    params.sync_buffer = call.sync_buffer.data();
    return params;
  }

  static KernelParams make_elemt_params(const Call<T>& call, OpKind op) {
    KernelParams params = call.make_backward_params(op);
    if (params.training) params.sync_buffer = call.sync_buffer.data();
    return params;
  }

  void run_in_stages(const Call<T>& call, KernelParams params) {
    params.sync_buffer = call.sync_buffer.data();
    params.stages = kReduce | kFinalize;
    backend_.run(params);
    params.stages = kFinalize | kApply;
    params.grad_alpha = params.grad_weight = params.grad_bias = {};
    backend_.run(params);
  }

  Backend& backend_;
};

// Calls check(T{}) for each dtype that the command line names, and returns the exit status.
template <class Check>
int check_dtypes(int argc, char** argv, Check check) {
  const std::map<std::string, Dtype> dtypes{{"float64", Dtype::kFloat64},
                                            {"float32", Dtype::kFloat32},
                                            {"float16", Dtype::kFloat16},
                                            {"bfloat16", Dtype::kBFloat16}};
  for (int i = 1; i < argc; ++i) visit_dtype(dtypes.at(argv[i]), check);
  std::printf("%d checks, %d wrong\n", check_count, failure_count);
  return failure_count > 0;
}

}  // namespace talu::check
