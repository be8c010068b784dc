// Checks the CPU kernels of the instruction set TALU_ISA against float64, without torch, so that
// they can also run under an emulator.
#include "check_ops.h"
#include "cpu/backend.h"

namespace talu::check {
namespace {

// Larger shapes are skipped. An emulator is slow, and they differ only in code common to all sets.
#ifdef TALU_EMULATED
constexpr int64_t kMaxElements = 2300;
#else
constexpr int64_t kMaxElements = INT64_MAX;
#endif

// Beyond kShapes: several bands, tiles and groups, a short last group, and both schedules.
constexpr Geometry kCpuGeometries[] = {{1, 1, 40003}, {70, 530, 1}, {1100, 24, 1}, {3, 35, 49},
                                       {5, 33, 1030}, {2, 2, 9001}, {3, 300, 5}};
constexpr Image kCpuImages[] = {
    {2, 1, 14, 14}, {1, 2, 28, 28}, {2, 20, 14, 14}, {1, 2, 66, 70}, {2, 528, 4, 4}};

// Runs the tasks last to first, since no result may depend on their order.
void run_reversed(int64_t count, int64_t, void (*body)(const void*, int64_t, int64_t),
                  const void* context) {
  for (int64_t i = count; i > 0; --i) body(context, i - 1, i);
}

struct CpuBackend {
  static constexpr bool kRecomputesArgmax = false;
  void run(const KernelParams& params) const { cpu::TALU_ISA::run(params, run_reversed); }
  void run_groups(const KernelParams& params, const GroupParams& groups) const {
    cpu::TALU_ISA::run_groups(params, groups, run_reversed);
  }
};

// Gaps that the binding does not produce: unordered, not nested, or after every element.
template <class T>
void check_arbitrary_gaps(Geometry geometry, std::initializer_list<Gap> gaps) {
  const Inputs in = draw_inputs<T>(geometry, {Normalization::kNone, Other::kMultiplied});
  const Oracle expected(in);
  const Call<T> call{in, expected, 0};
  Values gate, up;
  for (int64_t i = 0; i < geometry.size(); ++i) {
    int64_t offset = i;
    for (const Gap gap : gaps) offset += i / gap.run * gap.size;
    gate.resize(offset, NAN);
    up.resize(offset, NAN);
    gate.push_back(in.input[i]);
    up.push_back(in.other[i]);
  }
  const Array<T> strided_gate(gate), strided_up(up);
  KernelParams params = call.make_backward_params(OpKind::kGatedTaluBackward);
  params.operands[kInput] = strided_gate.data();
  params.operands[kOther] = strided_up.data();
  std::ranges::copy(gaps, params.gaps);
  CpuBackend().run(params);
  call.compare("grad_up", call.grad_other, expected.grad_other);
  call.compare_gradients();
}

// Every 16-bit value, or else 200 negative values per binade and the special ones.
template <class T>
Values make_sweep() {
  Values values{INFINITY, -INFINITY, NAN, 0.0, -0.0};
  if constexpr (sizeof(T) == 2) {
    for (int bits = 0; bits < 1 << 16; ++bits) values.push_back(decode(T{uint16_t(bits)}));
  } else {
    for (double exponent = -149; exponent < 127; exponent += 0.005) {
      values.push_back(T(-std::exp2(exponent)));
    }
  }
  return values;
}

// The accuracy table of docs/api.md, with an alpha that turns tanh's error into the most ulps.
template <class T>
void check_accuracy() {
  constexpr int kIndex = int(kDtypeFor<T>);
  constexpr int kMantissaBits[] = {52, 23, 10, 7}, kMinExponent[] = {-1022, -126, -14, -126};
  constexpr double kOutputUlps[] = {8, 4, 1, 1}, kGradientError[] = {1e-13, 1e-5, 0, 0};
  constexpr double kGradientFloor[] = {-350, -40, -INFINITY, -INFINITY};
  const auto get_ulp = [&](double x) {
    return std::ldexp(1.0, std::max(std::ilogb(x), kMinExponent[kIndex]) - kMantissaBits[kIndex]);
  };
  const auto is_close = [](double actual, double expected, double tolerance) {
    if (!std::isfinite(expected))
      return std::isnan(expected) ? std::isnan(actual) : actual == expected;
    return std::abs(actual - expected) <= tolerance;
  };

  const Values x = make_sweep<T>();
  const Array<T> input(x), grad(Values(x.size(), 1)), output(x), grad_input(x);
  KernelParams params{OpKind::kForwardBackward, kDtypeFor<T>, {1, 1, int64_t(x.size())}};
  params.operands[kInput] = input.data();
  params.operands[kGrad] = grad.data();
  params.operands[kOutput] = output.data();
  params.operands[kGradInput] = grad_input.data();
  const double alpha = params.alpha_value = 1.99f;
  CpuBackend().run(params);

  const Values outputs = output.read(), slopes = grad_input.read();
  ++check_count;
  for (size_t i = 0; i < x.size(); ++i) {
    const double y = x[i] > 0 ? x[i] : alpha * std::tanh(x[i]);
    const double slope = x[i] > 0 ? 1 : alpha / std::pow(std::cosh(x[i]), 2);
    const double slope_tolerance = x[i] < kGradientFloor[kIndex]
                                       ? std::exp(2 * kGradientFloor[kIndex]) * 4 * alpha
                                       : std::max(kGradientError[kIndex] * slope, get_ulp(slope));
    if (is_close(outputs[i], y, kOutputUlps[kIndex] * get_ulp(y)) &&
        (std::isnan(y) || std::signbit(outputs[i]) == std::signbit(y)) &&
        is_close(slopes[i], slope, slope_tolerance)) {
      continue;
    }
    ++failure_count;
    std::printf("wrong at x = %.17g, dtype %d: output %.17g for %.17g, slope %.17g for %.17g\n",
                x[i], kIndex, outputs[i], y, slopes[i], slope);
    return;
  }
}

// Adding an fp32 bias to 0 gives every value that the kernels may have to round.
void check_bfloat16_rounding() {
  constexpr std::pair<uint32_t, uint16_t> kCases[] = {
      {0x3f807fff, 0x3f80}, {0x3f808000, 0x3f80}, {0x3f808001, 0x3f81}, {0x3f817fff, 0x3f81},
      {0x3f818000, 0x3f82}, {0x3fff8000, 0x4000}, {0x7f7f8000, 0x7f80}, {0x7fffffff, 0x7fc0}};
  for (auto [bias_bits, expected_bits] : kCases) {
    BFloat16 elements[40] = {};
    KernelParams params{OpKind::kBiasTalu, Dtype::kBFloat16, {1, 1, std::size(elements)}};
    params.operands[kInput] = params.operands[kOutput] = elements;
    params.bias = {&bias_bits};
    CpuBackend().run(params);
    ++check_count;
    if (std::ranges::all_of(elements,
                            [bits = expected_bits](BFloat16 y) { return y.bits == bits; }))
      continue;
    ++failure_count;
    std::printf("wrong rounding of %08x to bfloat16\n", bias_bits);
  }
}

template <class T>
void check_cpu(T) {
  CpuBackend backend;
  Checker<T, CpuBackend> checker(backend);
  std::vector<Shape> shapes(std::begin(kShapes), std::end(kShapes));
  for (const Geometry geometry : kCpuGeometries) shapes.push_back({geometry});
  for (const Shape shape : shapes) {
    if (shape.geometry.size() > kMaxElements) continue;
    checker.check_single_pass_ops(shape);
    checker.check_two_pass_ops(shape);
  }
  for (const GroupShape shape : kGroupShapes) {
    if (shape.geometry.size() <= kMaxElements) checker.check_group_norm_ops(shape);
  }
  std::vector<Image> images(std::begin(kImages), std::end(kImages));
  images.insert(images.end(), std::begin(kCpuImages), std::end(kCpuImages));
  for (const Image image : images) {
    if (image.batch * image.channels * image.height * image.width > kMaxElements) continue;
    checker.check_pooling_ops(image);
  }
  for (const Geometry geometry : {Geometry{1, 1, 1500}, {20, 75, 1}, {4, 6, 64}}) {
    check_arbitrary_gaps<T>(geometry, {});
    check_arbitrary_gaps<T>(geometry, {{1, 1}});
    check_arbitrary_gaps<T>(geometry, {{50, 3}, {1, 2}, {7, 5}});
    check_arbitrary_gaps<T>(geometry, {{96, 5}, {64, 9}});
  }
  check_accuracy<T>();
  if constexpr (kDtypeFor<T> == Dtype::kBFloat16) check_bfloat16_rounding();
}

}  // namespace
}  // namespace talu::check

int main(int argc, char** argv) {
  return talu::check::check_dtypes(argc, argv, [](auto type) { talu::check::check_cpu(type); });
}
