// Maps a call to its functor. The CPU is compute-bound, so it has variants of some ops that
// evaluate fewer tanh, and does not compile the variants that recompute what it can store.
#pragma once

#include "core/ops.h"
#include "cpu/backend.h"

namespace talu::cpu::TALU_ISA {

// Keeps the activation in the output between the passes.
template <class Math>
struct TaluNormForwardStoreActivation : TaluNormForward<Math> {
  using Base = TaluNormForward<Math>;
  using Value = typename Math::Value;
  static constexpr unsigned kReduceWrites = operand_mask(kOutput), kApplyReads = kReduceWrites;
  static_assert(std::is_same_v<typename Math::Storage, typename Math::Scalar>,
                "a 16-bit output would round the activation");

  static TALU_INLINE void reduce(const Value* constants, Value* elements, Value* sums) {
    elements[kOutput] = Base::activation(constants, elements);
    Base::accumulate_stats(constants, elements[kOutput], sums);
  }

  static TALU_INLINE void apply(const Value* constants, Value* elements) {
    elements[kOutput] = Base::normalize(constants, elements[kOutput]);
  }
};

// With alpha >= 0 TaLU is monotonic, so a window's maximum takes one tanh and not four.
template <class Math, class Layer>
struct MonotonicPoolForward : PoolForward<Math, Layer> {
  using Value = typename Math::Value;

  static TALU_INLINE void apply(const Value* constants, Value* elements) {
    Value keys[kWindowSize];
    if constexpr (std::is_same_v<Layer, TaluNorm<Math>>) {
      // A negative scale turns the smallest input into the largest output.
      const Value sign =
          Math::if_positive(Value{} - constants[kScale], Math::constant(-1), Math::constant(1));
      TALU_UNROLL
      for (int i = 0; i < kWindowSize; ++i) keys[i] = elements[kInput + i] * sign;
      const Value input = find_max(keys) * sign;
      elements[kOutput] = Layer::output(constants, &input);
    } else {
      TALU_UNROLL
      for (int i = 0; i < kWindowSize; ++i)
        keys[i] = Layer::pre_activation(constants, elements + i);
      elements[kOutput] = talu_forward<Math>(find_max(keys), constants[kAlpha]);
    }
  }

 private:
  static TALU_INLINE Value select_max(Value a, Value b) { return Math::if_new_max(b, a, b, a); }

  static TALU_INLINE Value find_max(const Value* keys) {
    static_assert(kWindowSize == 4);
    return select_max(select_max(keys[0], keys[1]), select_max(keys[2], keys[3]));
  }
};

template <class Op>
inline constexpr bool kHasReducePass = Op::kNumSums > 0;

// The optional writes are always stored, and another op's apply pass completes them.
template <class Op>
inline constexpr bool kHasApplyPass = Op::kApplyWrites != 0 && Op::kOptionalWrites == 0;

// Whether the call satisfies the precondition of its op's variant.
template <class Math>
bool can_use_variant(const KernelParams& params) {
  if (params.op == OpKind::kTaluNorm) return params.stages == kAllStages;
  if (params.op != OpKind::kNormTaluPool && params.op != OpKind::kTaluNormPool) return false;
  const int64_t alpha_count = params.alpha.stride ? params.geometry.channels : 1;
  for (int64_t i = 0; i < alpha_count; ++i) {
    const auto alpha = load_channel<Math>(params.alpha, i, params.alpha_value);
    if (!(alpha >= 0 && __builtin_isfinite(alpha))) return false;
  }
  return true;
}

template <class Math, class Visit>
auto visit_cpu_op(OpKind kind, bool use_variant, Visit visit) {
  if (use_variant) {
    if (kind == OpKind::kNormTaluPool)
      return visit(MonotonicPoolForward<Math, NormTalu<Math, false>>{});
    if (kind == OpKind::kTaluNormPool) return visit(MonotonicPoolForward<Math, TaluNorm<Math>>{});
    if constexpr (sizeof(typename Math::Storage) > 2) {
      if (kind == OpKind::kTaluNorm) return visit(TaluNormForwardStoreActivation<Math>{});
    }
  }
  using Result = decltype(visit(GatedForward<Math>{}));
  return visit_op<Math>(kind, [&]<class Op>(Op op) -> Result {
    // `run` replaces the first, and the binding never requests the second.
    if constexpr (std::is_same_v<Op, NormTaluBackward<Math, false, GradPre::kRecomputed>> ||
                  std::is_same_v<Op, TaluNormPoolBackwardElemt<Math>>) {
      std::abort();
    } else {
      return visit(op);
    }
  });
}

}  // namespace talu::cpu::TALU_ISA
