// The parameters of one launch: how its threads cover the tensor, and its shared memory layout.
#pragma once

#include "cuda/backend.h"

namespace talu::cuda {

// An additional stage: one block adds up the blocks' partial sums for a shared alpha.
inline constexpr unsigned kReduceGradAlpha = kAllStages + 1;

// A step through one channel's vectors. If `columns` moves a thread past the end of a run, it also
// skips the other channels' runs.
struct Stride {
  int64_t offset;
  unsigned columns;
};

// A Gap in loads, with the constants that replace a division by `run`.
struct VectorGap {
  uint64_t run, reciprocal;  // floor((2^64 - 1) / run)
  int64_t size;
  // For n < 2^31, n / run = (2 n * multiplier) >> (32 + shift).
  uint32_t multiplier, shift;
};

// Shared memory holds, in this order:
//   totals      double [sum, channel]
//   constants   Scalar [channel, constant]
//   scratch     Scalar [sum, group, column]; a group is a warp after shuffles, or else a worker
//   cache       Vector [iteration, reused operand, thread]
struct SmemLayout {
  int tile_channels, tile_columns, groups;
  bool uses_shuffles;
  int constants_offset, scratch_offset, cache_offset;  // In bytes.
};

// Odd, against bank conflicts.
TALU_INLINE constexpr int get_constants_stride(int num_constants) { return num_constants | 1; }

struct LaunchParams {
  unsigned stages;
  ReductionStrategy strategy;
  bool has_sums;  // Whether anything reads the first pass's sums.
  bool reversed;  // Whether blocks take the tiles and splits in reverse order.
  unsigned threads_per_tile, workers_per_block;
  unsigned samples, tiles, splits;  // The tiles are those of one sample.
  // Of the launch that wrote the partial sums. A channel has a term per split and replica.
  unsigned partial_terms, partial_blocks;
  unsigned channel_columns;  // A channel's consecutive columns in a tile.
  int64_t channels, replicated_channels;

  // See Tiling. A thread leaves a run at column `wrap`, which it never reaches in a single run.
  int64_t width, sample_stride, row_stride, run_vectors, skip;
  unsigned wrap, peeled;
  Stride next, previous, to_last;
  // Every worker runs `iterations`; in the last, only the first `last_workers` have a vector.
  int iterations, cached_iterations;
  unsigned last_workers;
  VectorGap gaps[kMaxGaps];

  SmemLayout smem;
  int smem_bytes;
  double* alpha_partials;  // [block]
  void* partials;          // [sample, sum, split, replica, channel]

  unsigned count_blocks() const { return samples * tiles * splits; }
};

inline bool are_sums_read(const KernelParams& params, const KernelInfo& kernel) {
  return kernel.num_sums > 0 && params.stages & kReduce && params.stages & kFinalize;
}

inline int count_cache_bytes_per_iteration(const KernelInfo& kernel, int threads) {
  return kernel.num_reused_operands * threads * kernel.vec_size * kernel.element_bytes;
}

SmemLayout make_smem_layout(const KernelParams& params, const KernelInfo& kernel,
                            const LaunchConfig& config);
int count_cacheable_iterations(const KernelParams& params, const KernelInfo& kernel,
                               const LaunchConfig& config, const DeviceProperties& device);

}  // namespace talu::cuda
