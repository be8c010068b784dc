// An op's functions behind pointers, so that the code that schedules them is compiled once.
#pragma once

#include "cpu/constant_usage.h"
#include "cpu/kernel.h"
#include "cpu/ops.h"

namespace talu::cpu::TALU_ISA {

// The per-channel functions take the first `channel_count` channels of their tables.
template <class Math, class Scalar = typename Math::Scalar>
struct OpInfo {
  int constant_count;
  bool has_strided_operands;
  void (*prepare)(const KernelParams&, int64_t channel_count, ChannelTable<Scalar> constants);
  void (*finalize)(const KernelParams&, int64_t channel_count, ChannelTable<Scalar> constants,
                   ChannelTable<double> totals) = nullptr;
  PassInfo<Math> reduce{}, apply{};
};

// The loops copy the parameters, so that what depends on them alone is hoisted.
template <class Math, class Op, class Scalar = typename Math::Scalar>
struct ChannelLoops {
  static void prepare(const KernelParams& params_in_memory, int64_t channel_count,
                      ChannelTable<Scalar> table) {
    const KernelParams params = params_in_memory;
    const int64_t end = table.first_channel + channel_count;
    for (int64_t channel = table.first_channel; channel < end; ++channel) {
      Scalar constants[Op::kNumConstants] = {};
      Op::prepare(params, channel, constants);
      store_constants(constants, table, channel);
    }
  }

  static void finalize(const KernelParams& params_in_memory, int64_t channel_count,
                       ChannelTable<Scalar> table, ChannelTable<double> totals_table) {
    const KernelParams params = params_in_memory;
    const int64_t end = table.first_channel + channel_count;
    for (int64_t channel = table.first_channel; channel < end; ++channel) {
      Scalar constants[Op::kNumConstants];
      double totals[kMaxAccumulators] = {};
      for (int k = 0; k < Op::kNumConstants; ++k) constants[k] = table.at(k, channel);
      for (int k = 0; k < Op::kNumSums; ++k) totals[k] = totals_table.at(k, channel);
      Op::finalize(params, channel, totals, true, constants);
      if constexpr (kHasApplyPass<Op>) store_constants(constants, table, channel);
    }
  }

  static TALU_INLINE void store_constants(const Scalar* constants, ChannelTable<Scalar> table,
                                          int64_t channel) {
    constexpr bool kRoundsToBFloat16 = Math::kDtype == Dtype::kBFloat16;
    for (int k = 0; k < Op::kNumConstants; ++k) {
      table.at(k, channel) = kRoundsToBFloat16 ? canonicalize_nan(constants[k]) : constants[k];
    }
  }
};

template <class Math>
OpInfo<Math> get_op_info(const KernelParams& params) {
  const bool use_variant = can_use_variant<Math>(params);
  OpInfo<Math> info = visit_cpu_op<Math>(params.op, use_variant, []<class Op>(Op) {
    using Loops = ChannelLoops<Math, Op>;
    OpInfo<Math> result{Op::kNumConstants, Op::kStridedOperands != 0, Loops::prepare};
    if constexpr (kHasReducePass<Op>) {
      result.reduce = make_pass_info<Math, ReducePass<Op>>();
      result.finalize = Loops::finalize;
    }
    if constexpr (kHasApplyPass<Op>) result.apply = make_pass_info<Math, ApplyPass<Op>>();
    return result;
  });
  visit_cpu_op<DependencyMath<typename Math::Storage>>(params.op, use_variant, [&]<class Op>(Op) {
    using Value = typename Op::Value;
    if constexpr (kHasReducePass<Op>) {
      info.reduce.used_constants = find_used_constants<ReducePass<Op>, Value>();
    }
    if constexpr (kHasApplyPass<Op>) {
      info.apply.used_constants = find_used_constants<ApplyPass<Op>, Value>();
    }
  });
  return info;
}

}  // namespace talu::cpu::TALU_ISA
