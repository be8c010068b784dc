// What the binding passes to a backend: one op and its operands, as a plain struct.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define TALU_INLINE __host__ __device__ __forceinline__
#define TALU_KERNEL_INLINE __device__ __forceinline__
#else
// Forced, so that the linker cannot share a copy that was compiled for a wider instruction set.
#define TALU_INLINE inline __attribute__((always_inline))
#define TALU_KERNEL_INLINE TALU_INLINE
#endif

#if defined(__CUDACC__) || defined(__clang__)
#define TALU_UNROLL _Pragma("unroll")
#else
#define TALU_UNROLL _Pragma("GCC unroll 16")
#endif

namespace talu {

enum class Dtype { kFloat64, kFloat32, kFloat16, kBFloat16 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr Dtype kDtypeFor = std::is_same_v<T, double>    ? Dtype::kFloat64
                                   : std::is_same_v<T, float>   ? Dtype::kFloat32
                                   : std::is_same_v<T, Float16> ? Dtype::kFloat16
                                                                : Dtype::kBFloat16;

// 16-bit types are computed in float.
template <class T>
using OpMathType = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `visit` with a value of the dtype's storage type.
template <class Visit>
auto visit_dtype(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat64) return visit(double{});
  if (dtype == Dtype::kFloat32) return visit(float{});
  if (dtype == Dtype::kFloat16) return visit(Float16{});
  return visit(BFloat16{});
}

TALU_INLINE constexpr int64_t ceil_div(int64_t count, int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

// A dense tensor in memory order: NCHW is {N, C, HW}, and NHWC (channels-last) is {NHW, C, 1}.
// A single channel is always one run, with outer = 1.
struct Geometry {
  int64_t outer, channels, inner;

  TALU_INLINE int64_t per_channel() const { return outer * inner; }
  TALU_INLINE int64_t size() const { return per_channel() * channels; }
};

// One value per channel, in a dtype of its own. With stride 0 the channels share one.
struct ChannelArray {
  void* data = nullptr;
  int64_t stride = 0;
  Dtype dtype = Dtype::kFloat32;
};

// Elements that a strided operand skips after every `run` elements of the geometry. Element i is at
// offset i + sum over the gaps of (i / run) * size. A gap of size 0 is unused.
//
//   One half of a packed [rows, 2F] matrix    {F, F}
//   The first elements of 2x2 windows         {K, K}                           a . a . .
//   in an H x W image with h x w windows;     {K w, K (2W - 2w)}               . . . . .
//   K is C in NHWC, and 1 in NCHW             {K w h, K W (H - 2h)}            a . a . .
struct Gap {
  int64_t run = 1, size = 0;
};
inline constexpr int kMaxGaps = 3;

inline constexpr int kWindowSize = 4;

// The tensors that the loops read and write, all in one dtype. A pooling op has an input and an
// input gradient for each element of the window, in row-major order.
enum Operand {
  kInput,
  kOther = kInput + kWindowSize,
  kGrad,
  kOutput,
  kSaved,    // A copy of the input.
  kGradPre,  // The gradient of the pre-activation, which is also that of an added kOther.
  kGradOther = kGradPre,
  kGradInput,
  kNumOperands = kGradInput + kWindowSize,
};

template <class... Operands>
constexpr unsigned operand_mask(Operands... each) {
  return (0u | ... | (1u << each));
}

constexpr unsigned window_mask(Operand first) { return ((1u << kWindowSize) - 1) << first; }

TALU_INLINE constexpr bool contains(unsigned mask, int operand) { return (mask >> operand) & 1; }

inline constexpr unsigned kWindowOperands = window_mask(kInput) | window_mask(kGradInput);

// An op reduces over each channel, finalizes its constants from the sums, then applies them. A call
// may omit stages: in eval mode, or to run a collective between them.
enum Stage : unsigned { kReduce = 1, kFinalize = 2, kApply = 4, kAllStages = 7 };

enum class OpKind {
  kTalu,
  kTaluSaveInput,
  kBiasTalu,
  kAddTalu,
  kForwardBackward,
  kTaluBackward,
  kBiasTaluBackward,
  kAddTaluBackward,
  kNormTalu,
  kNormAddTalu,
  kNormTaluBackward,
  kNormTaluBackwardStoreGrad,
  kNormAddTaluBackward,
  kFrozenNormTaluBackward,
  kFrozenNormAddTaluBackward,
  kGatedTalu,
  kGatedTaluBackward,
  kTaluNorm,
  kTaluNormBackwardReduce,
  kTaluNormBackwardElemt,
  kNormTaluPool,
  kNormTaluPoolBackward,
  kTaluNormPool,
  kTaluNormPoolBackwardReduce,
  kTaluNormPoolBackwardElemt,
};

// Rows of KernelParams::stats. The mean is hi + lo, for more precision than one float has. Only
// TaLU -> BatchNorm has the last row. They hold all that backward needs of the parameters but
// alpha.
enum StatsRow {
  kMeanHiRow,
  kMeanLoRow,
  kInvStdRow,
  kScaleRow,
  kBiasRow,
  kInputBiasRow,
  kStatsRows
};

// Per channel: the count, then the mean and M2 (forward) or grad_bias and grad_weight (backward).
inline constexpr int kSyncBufferRows = 3;

struct KernelParams {
  OpKind op;
  Dtype dtype;
  Geometry geometry;
  unsigned stages = kAllStages;
  void* operands[kNumOperands] = {};

  // The operands hold this many tensors of the geometry back to back, each with sums of its own.
  // The loops pass an op the channel sample * geometry.channels + channel. Dense operands only.
  int64_t sample_count = 1;
  // For GroupNorm, whose channels are (sample, channel): the length of alpha, weight and bias.
  int64_t parameter_count = 0;

  Gap gaps[kMaxGaps];  // Of the op's kStridedOperands. All other operands are dense.

  // `input_bias` is added to the input of a BatchNorm op, in either order.
  ChannelArray alpha, weight, bias, input_bias;
  ChannelArray grad_alpha, grad_weight, grad_bias, grad_input_bias;
  double alpha_value = 1;  // Used if `alpha` is absent.

  ChannelArray running_mean, running_var;  // If absent outside training, 0 and 1.
  int64_t* batches_tracked = nullptr;
  bool training = false;
  bool cumulative = false;  // Average over `batches_tracked`, which the caller has incremented.
  double momentum = 0, eps = 0;
  // [kStatsRows, channels] of OpMathType. A forward kFinalize writes it, and other calls read it.
  void* stats = nullptr;
  // The input's values per channel, for a pooling op: its geometry is that of the output.
  int64_t unpooled_count = 0;
  bool scatter = true;  // Whether the first pass stores the op's kOptionalWrites.

  // [kSyncBufferRows, channels]. kFinalize writes it after kReduce, or reads it instead of kReduce.
  double* sync_buffer = nullptr;

  // Whether collectives may run on other streams. A cooperative launch would wait for their end.
  bool may_overlap_collectives = false;

  // The columns of `stats` and `sync_buffer`.
  TALU_INLINE int64_t count_channels() const { return sample_count * geometry.channels; }

  // If so the loop sums alpha's gradient, since an op finalizes one channel at a time.
  TALU_INLINE bool sums_alpha_across_channels() const {
    return grad_alpha.data && grad_alpha.stride == 0 && count_channels() > 1;
  }
};

}  // namespace talu
