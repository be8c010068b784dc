// The kernel, which runs one block through the stages of a launch for any op.
#pragma once

#include <array>

#include "core/functor.h"
#include "cuda/thread_loop.cuh"

namespace talu::cuda {

// Calls update(index in the tile, channel, constants) for each channel of the block's tile.
template <class Op, class Scalar, class Update>
TALU_KERNEL_INLINE void update_constants(const Block<Scalar>& block, Update update) {
  TALU_NO_UNROLL
  for (int i = thread_index(); i < block.launch.smem.tile_channels; i += thread_count()) {
    if (block.get_replicated_channel(i) >= block.launch.replicated_channels) continue;
    const int64_t channel = block.sample * block.launch.channels + block.get_channel(i);
    update(i, channel, block.constants(i, Op::kNumConstants));
  }
  sync_block();
}

template <class Op, class T, int vec_size, Traversal traversal>
void TALU_KERNEL(kMaxThreadsPerBlock,
                 (ThreadLoop<Op, T, vec_size, traversal>::kBlocksPerMultiprocessor))
    map_and_reduce(const KernelParams params, const LaunchParams launch) {
  using Scalar = OpMathType<T>;
  using Loop = ThreadLoop<Op, T, vec_size, traversal>;
  const Block<Scalar> block(launch);
  grid_dependency_wait();
  update_constants<Op>(block, [&](int, int64_t channel, Scalar* constants) {
    // Through registers, since a store to shared memory would wait for each load in turn.
    Scalar values[Op::kNumConstants] = {};
    Op::prepare(params, channel, values);
    TALU_UNROLL
    for (int k = 0; k < Op::kNumConstants; ++k) constants[k] = values[k];
  });

  if constexpr (Op::kNumSums > 0) {
    if (launch.stages & kReduce) {
      Loop(params, block).reduce();
      if (launch.has_sums)
        block.block_reduce_sum(Op::kNumSums, params.sums_alpha_across_channels());
    }
    if (launch.strategy == ReductionStrategy::kGrid) sync_grid();
    // Without a second pass, only the block that stores a tile's results needs them.
    if (launch.stages & kFinalize && (launch.stages & kApply || block.split == 0)) {
      if (launch.has_sums && launch.partial_terms > 1) block.reduce_partials(Op::kNumSums);
      update_constants<Op>(block, [&](int i, int64_t channel, Scalar* constants) {
        double totals[Op::kNumSums];
        TALU_UNROLL
        for (int k = 0; k < Op::kNumSums; ++k) {
          totals[k] = launch.has_sums ? block.totals()[k * launch.smem.tile_channels + i] : 0;
        }
        Op::finalize(params, channel, totals, block.owns_channel(i), constants);
      });
    }
    if (launch.stages & kReduceGradAlpha && block.index == block_count() - 1) {
      const double total = block.reduce_grad_alpha();
      if (thread_index() == 0) store_channel<Math<T>>(params.grad_alpha, 0, total);
    }
  }
  if constexpr (Op::kApplyWrites != 0) {
    if (launch.stages & kApply) Loop(params, block).apply();
  }
}

template <class Op, class T, int vec_size, Traversal traversal>
KernelInfo make_kernel_info() {
  using Loop = ThreadLoop<Op, T, vec_size, traversal>;
  return {reinterpret_cast<const void*>(map_and_reduce<Op, T, vec_size, traversal>),
          traversal,
          vec_size,
          sizeof(T),
          sizeof(OpMathType<T>),
          Op::kNumConstants,
          Op::kNumSums,
          Loop::kUnroll,
          Loop::kBlocksPerMultiprocessor * kMaxThreadsPerBlock,
          count_operands(Loop::kReusedOperands),
          Op::kApplyWrites != 0,
          Loop::kHas32BitOffsets};
}

template <class Op, class T>
KernelVariants make_kernel_variants() {
  using enum Traversal;
  constexpr int kFull = kVectorBytes / sizeof(T);
  static const auto variants = [] {
    const KernelInfo scalar = make_kernel_info<Op, T, 1, kPlanar>();
    if constexpr (sizeof(T) == 8) {
      // Arithmetic limits float64, so wider loads would only lengthen the build.
      return std::array{scalar};
    } else if constexpr (!kIsPooling<Op>) {
      return std::array{make_kernel_info<Op, T, kFull, kInterleaved>(),
                        make_kernel_info<Op, T, kFull, kPlanar>(), scalar};
    } else if constexpr (sizeof(T) == 4) {
      // There are registers for the windows of only four channels. A single paired window suits
      // every even width.
      return std::array{make_kernel_info<Op, T, 4, kInterleaved>(),
                        make_kernel_info<Op, T, 1, kPaired>(), scalar};
    } else {
      // With half the bytes per window, sharing an address among four saves needed instructions.
      return std::array{make_kernel_info<Op, T, 4, kInterleaved>(),
                        make_kernel_info<Op, T, 4, kPaired>(),
                        make_kernel_info<Op, T, 1, kPaired>(), scalar};
    }
  }();
  return variants;
}

}  // namespace talu::cuda
