// The interface of an op. The loops call, for whichever passes an op has:
//
//   prepare(params, channel, constants)      loads the channel's constants
//   reduce(constants, elements, sums)        first pass over the elements: maps and sums
//   finalize(params, channel, totals, write_outputs, constants)   updates the constants
//   apply(constants, elements)               second pass over the elements: maps
//
// `constants` is indexed by Constant and `elements` by Operand. `finalize` may run several times
// for a channel, and stores its per-channel results in the one call with `write_outputs`.
#pragma once

#include "core/channel_array.h"
#include "core/formula.h"
#include "core/kernel_params.h"

namespace talu {

// Ordered so that each op needs only a prefix.
enum Constant {
  kAlpha,
  kBias,
  kMeanHi,
  kScale,
  kMeanLo,
  kInvStd,
  kGradScale,
  kGradBias,
  kInputBias,
  kMaxConstants
};

// The sums of a backward op. The loops rely on alpha's being first.
enum GradientSum { kAlphaSum, kGradSum, kGradCenteredSum, kMaxAccumulators };

// Defaults, which an op hides with its own members.
struct Functor {
  static constexpr int kNumSums = 0;
  static constexpr unsigned kReduceReads = 0, kReduceWrites = 0, kApplyReads = 0, kApplyWrites = 0;
  // Addressed through KernelParams::gaps.
  static constexpr unsigned kStridedOperands = 0;
  // Those of kReduceWrites that are not needed without KernelParams::scatter.
  static constexpr unsigned kOptionalWrites = 0;
};

// The two passes under common names, so that one loop serves both.
template <class Op>
struct ReducePass {
  static constexpr int kNumConstants = Op::kNumConstants, kNumSums = Op::kNumSums;
  static constexpr unsigned kReads = Op::kReduceReads, kWrites = Op::kReduceWrites;
  static constexpr unsigned kStridedOperands = Op::kStridedOperands,
                            kOptionalWrites = Op::kOptionalWrites;
  static_assert(kNumConstants <= kMaxConstants && 0 < kNumSums && kNumSums <= kMaxAccumulators);
  static_assert((kOptionalWrites & ~kWrites) == 0 && (kOptionalWrites & Op::kApplyReads) == 0);

  template <class Value>
  static TALU_KERNEL_INLINE void map(const Value* constants, Value* elements, Value* sums) {
    Op::reduce(constants, elements, sums);
  }
};

template <class Op>
struct ApplyPass {
  static constexpr int kNumConstants = Op::kNumConstants, kNumSums = 0;
  static constexpr unsigned kReads = Op::kApplyReads, kWrites = Op::kApplyWrites;
  static constexpr unsigned kStridedOperands = Op::kStridedOperands, kOptionalWrites = 0;
  static_assert(kNumConstants <= kMaxConstants && kWrites != 0);

  template <class Value>
  static TALU_KERNEL_INLINE void map(const Value* constants, Value* elements, Value*) {
    Op::apply(constants, elements);
  }
};

template <class Math>
TALU_KERNEL_INLINE void store_grad_alpha(const KernelParams& params, int64_t channel,
                                         const double* totals) {
  if (params.sums_alpha_across_channels()) return;
  store_channel<Math>(params.grad_alpha, channel, totals[kAlphaSum]);
}

}  // namespace talu
