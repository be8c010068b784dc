// Instantiates the kernels of one dtype, in two shards that can be compiled in parallel. A
// translation unit holds the shard TALU_SHARD, or both if that is undefined.
#pragma once

#include "core/ops.h"
#include "cuda/kernel.cuh"

namespace talu::cuda {

// The backward ops without pooling are about half of the code.
template <class Op>
inline constexpr int kShardOf = contains(Op::kReduceReads, kGrad) && !kIsPooling<Op>;

template <class T, int shard>
std::optional<KernelVariants> find_kernel_variants(OpKind op) {
  return visit_op<Math<T>>(op, []<class Op>(Op) -> std::optional<KernelVariants> {
    if constexpr (kShardOf<Op> == shard) {
      return make_kernel_variants<Op, T>();
    } else {
      return std::nullopt;
    }
  });
}

}  // namespace talu::cuda

#define TALU_INSTANTIATE_SHARD(T, shard)                                         \
  namespace talu::cuda {                                                         \
  template std::optional<KernelVariants> find_kernel_variants<T, shard>(OpKind); \
  }

#ifdef TALU_SHARD
#define TALU_INSTANTIATE_KERNELS(T) TALU_INSTANTIATE_SHARD(T, TALU_SHARD)
#else
#define TALU_INSTANTIATE_KERNELS(T) TALU_INSTANTIATE_SHARD(T, 0) TALU_INSTANTIATE_SHARD(T, 1)
#endif
