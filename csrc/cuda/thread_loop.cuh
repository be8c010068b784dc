// One thread's loop over its vectors: forwards to reduce, backwards to apply.
//
// A block is `workers_per_block` workers, each `threads_per_tile` threads wide. The workers of a
// tile's blocks take its vectors in turn. With 2 workers per block and 2 splits, in NHWC:
//
//              tile 0             tile 1
//   row 0   [t0][t1][t2][t3]   [t0][t1][t2][t3]   split 0, worker 0   iteration 0
//   row 1   [t4][t5][t6][t7]   [t4][t5][t6][t7]   split 0, worker 1
//   row 2   [t0][t1][t2][t3]   [t0][t1][t2][t3]   split 1, worker 2
//   row 3   [t4][t5][t6][t7]   [t4][t5][t6][t7]   split 1, worker 3
//   row 4   [t0][t1][t2][t3]   [t0][t1][t2][t3]   split 0, worker 0   iteration 1
//
// In NCHW a tile is usually one channel and one thread wide, and the workers advance along its run,
// then on to its run in the next row.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/block.cuh"
#include "cuda/operand_vectors.cuh"

namespace talu::cuda {

// A thread's sums move to shared memory after this many iterations, to bound their rounding error.
inline constexpr int kIterationsPerSum = 32;

TALU_INLINE constexpr int count_operands(unsigned mask) {
  int count = 0;
  for (int operand = 0; operand < kNumOperands; ++operand) count += contains(mask, operand);
  return count;
}

template <class Op>
inline constexpr bool kIsPooling = contains(Op::kStridedOperands, kInput + 1);

template <class Op, class T, int vec_size, Traversal traversal>
class ThreadLoop {
 public:
  using Scalar = OpMathType<T>;
  static constexpr bool kInterleaved = traversal == Traversal::kInterleaved;
  static constexpr bool kPaired = traversal == Traversal::kPaired;
  // A window's 64-bit addresses would take as many instructions as its arithmetic. With 32 bits, an
  // idle thread loads from offset 0, which is cheaper than predicating each address.
  static constexpr bool kHas32BitOffsets = kIsPooling<Op> && traversal != Traversal::kPlanar;
  static constexpr bool kSingleWindow = kPaired && vec_size == 1;
  // Constants and sums for several channels, float64 and windows each take twice the registers.
  static constexpr int kBlocksPerMultiprocessor =
      kInterleaved || sizeof(T) == 8 || (kIsPooling<Op> && !kSingleWindow) ? 1 : 2;
  static constexpr unsigned kReusedOperands =
      (Op::kReduceReads | Op::kReduceWrites) & Op::kApplyReads;
  static constexpr int kLiveOperands =
      std::max(count_operands(Op::kReduceReads | kReusedOperands), count_operands(Op::kApplyReads));
  static constexpr int kLoadsInFlight = kSingleWindow ? 40 / sizeof(T)
                                        : kIsPooling<Op>
                                            ? (vec_size * sizeof(T) == 8 && vec_size > 1 ? 10 : 5)
                                            : (kInterleaved || vec_size * sizeof(T) <= 4 ? 8 : 4);
  static constexpr int kUnroll = int(std::bit_floor(unsigned(kLoadsInFlight / kLiveOperands)));
  static_assert(kUnroll > 0 && kIterationsPerSum % kUnroll == 0);

  TALU_KERNEL_INLINE ThreadLoop(const KernelParams& params, const Block<Scalar>& block)
      : params_(params), launch_(block.launch), block_(block) {
    const Position position = get_position();
    iterations_ =
        position.is_idle ? 0 : launch_.iterations - (position.worker >= launch_.last_workers);
    if constexpr (kInterleaved) {
      start_ = {Offset(position.worker * launch_.row_stride + position.in_row), 0};
    } else {
      const unsigned row = position.worker < launch_.wrap ? 0 : position.worker / launch_.wrap;
      const unsigned column = position.worker - row * launch_.wrap;
      const int64_t run_start =
          (uint64_t(position.in_row * params.geometry.inner) + vec_size - 1) / vec_size;
      start_ = {Offset(row * launch_.row_stride + run_start + column), column};
    }
    start_.offset += block.sample * launch_.sample_stride;
  }

  TALU_KERNEL_INLINE void reduce() const {
    using Pass = ReducePass<Op>;
    Constants constants;
    load_constants(constants);
    Cursor cursor = start_;
    int first = 0;
    do {
      Scalar sums[kChannelsPerThread][Op::kNumSums] = {};
      const int end = min(first + kIterationsPerSum, launch_.iterations);
      TALU_NO_UNROLL
      for (int iteration = first; iteration < end; iteration += kUnroll) {
        run_unrolled<Pass, true>(iteration, cursor, constants, sums);
      }
      run_peeled<Pass>(first, first + kIterationsPerSum, constants, sums);
      if (launch_.has_sums) add_to_scratch(sums, first == 0);
      first += kIterationsPerSum;
    } while (first < launch_.iterations);
  }

  // Backwards, since the vectors that were read last are the most likely to be in L2.
  TALU_KERNEL_INLINE void apply() const {
    using Pass = ApplyPass<Op>;
    Constants constants;
    load_constants(constants);
    Scalar no_sums[kChannelsPerThread][1];
    Cursor cursor = start_;
    advance(cursor, launch_.to_last);
    TALU_NO_UNROLL
    for (int iteration = (launch_.iterations - 1) & -kUnroll; iteration >= 0;
         iteration -= kUnroll) {
      run_unrolled<Pass, false>(iteration, cursor, constants, no_sums);
    }
    run_peeled<Pass>(0, INT32_MAX, constants, no_sums);
  }

 private:
  static constexpr int kChannelsPerThread = kInterleaved ? vec_size : 1;
  using Constants = Scalar[kChannelsPerThread][Op::kNumConstants];
  // Unsigned, since the offsets past a thread's last iteration may wrap.
  using Offset = std::conditional_t<kHas32BitOffsets, uint32_t, int64_t>;
  using Vectors = OperandVectors<T, vec_size, kPaired, Offset>;
  using Offsets = OperandOffsets<Offset>;

  struct Cursor {
    Offset offset;  // In vectors.
    unsigned column;
  };

  struct Position {
    unsigned in_tile, worker_in_block, worker;
    int64_t in_row;
    bool is_idle;
  };

  static TALU_KERNEL_INLINE int min(int a, int b) { return a < b ? a : b; }

  template <bool first_pass>
  static TALU_KERNEL_INLINE int get_iteration(int first, int i) {
    return first + (first_pass ? i : kUnroll - 1 - i);
  }

  // Recomputed where it is needed, so that it holds no registers during the loop.
  TALU_KERNEL_INLINE Position get_position() const {
    const unsigned worker = thread_index() / launch_.threads_per_tile;
    const unsigned in_tile = thread_index() - worker * launch_.threads_per_tile;
    const int64_t in_row = int64_t(block_.tile) * launch_.threads_per_tile + in_tile;
    return {in_tile, worker, block_.split * launch_.workers_per_block + worker, in_row,
            in_row >= launch_.width || worker >= launch_.workers_per_block};
  }

  TALU_KERNEL_INLINE void advance(Cursor& cursor, const Stride& stride) const {
    cursor.offset += stride.offset;
    if constexpr (kInterleaved) return;
    cursor.column += stride.columns;
    if (cursor.column < launch_.wrap) return;
    cursor.column -= launch_.wrap;
    cursor.offset += launch_.skip;
  }

  // A pooling op's input is at least twice as many loads as its output, so `dense` is below 2^31.
  static TALU_KERNEL_INLINE uint32_t get_skipped(uint32_t dense, const VectorGap& gap) {
    return (multiply_high(2 * dense, gap.multiplier) >> gap.shift) * uint32_t(gap.size);
  }

  static TALU_KERNEL_INLINE int64_t get_skipped(int64_t dense, const VectorGap& gap) {
    // The estimate is the quotient or one less.
    const uint64_t estimate = multiply_high(uint64_t(dense), gap.reciprocal);
    return (estimate + (dense - estimate * gap.run >= gap.run)) * gap.size;
  }

  template <bool first_pass>
  TALU_KERNEL_INLINE void get_offsets(int first, Cursor& cursor, Offsets* offsets) const {
    Offset dense[kUnroll], strided[kUnroll];
    TALU_UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      const bool is_idle = get_iteration<first_pass>(first, i) >= iterations_;
      dense[i] = strided[i] = kHas32BitOffsets && is_idle ? 0 : cursor.offset;
      advance(cursor, first_pass ? launch_.next : launch_.previous);
    }
    // Paired loads skip the first gap by their width.
    constexpr int kGaps = Op::kStridedOperands ? kMaxGaps : 0;
    TALU_UNROLL
    for (int k = kPaired; k < kGaps; ++k) {
      if (launch_.gaps[k].size == 0) continue;
      TALU_UNROLL
      for (int i = 0; i < kUnroll; ++i) strided[i] += get_skipped(dense[i], launch_.gaps[k]);
    }
    TALU_UNROLL
    for (int i = 0; i < kUnroll; ++i) offsets[i] = {dense[i], strided[i]};
  }

  TALU_KERNEL_INLINE void load_constants(Constants& constants) const {
    const unsigned channels = launch_.smem.tile_channels, run = launch_.channel_columns;
    unsigned channel_index = get_position().in_tile * kChannelsPerThread, column = 0;
    if constexpr (kInterleaved) {
      column = channel_index % run;
      channel_index = channel_index / run % channels;
    }
    TALU_UNROLL
    for (int i = 0; i < kChannelsPerThread; ++i) {
      TALU_UNROLL
      for (int k = 0; k < Op::kNumConstants; ++k) {
        constants[i][k] = block_.constants(channel_index, Op::kNumConstants)[k];
      }
      if (++column == run) column = 0, ++channel_index;
      if (channel_index == channels) channel_index = 0;
    }
  }

  TALU_KERNEL_INLINE void* get_cache_slot(int iteration, int operand) const {
    const int slot = iteration * count_operands(kReusedOperands) +
                     count_operands(kReusedOperands & ((1u << operand) - 1));
    return shared_memory() + launch_.smem.cache_offset +
           slot * thread_count() * unsigned(vec_size * sizeof(T));
  }

  template <class Pass, bool first_pass, bool in_smem>
  TALU_KERNEL_INLINE void load_unrolled(int first, const Offsets* offsets, Vectors* vectors) const {
    // A pass that only sums is followed by one that reads the same data.
    constexpr bool kOnlySums = (Pass::kWrites & ~Pass::kOptionalWrites) == 0;
    TALU_UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      const int iteration = get_iteration<first_pass>(first, i);
      const bool is_active = iteration < iterations_;
      TALU_UNROLL
      for (int operand = 0; operand < kNumOperands; ++operand) {
        if (!contains(Pass::kReads, operand)) continue;
        const bool is_reused = contains(kReusedOperands, operand);
        if (is_reused && in_smem && !first_pass) {
          if (is_active) vectors[i].load_cached(get_cache_slot(iteration, operand), operand);
        } else if (is_active || kHas32BitOffsets) {
          const bool last_use = !(is_reused || kOnlySums) || in_smem || !first_pass;
          vectors[i].template load<Pass>(params_, operand, offsets[i], last_use);
        }
      }
    }
  }

  // Issues the loads of kUnroll iterations before it uses any, to hide their latency.
  template <class Pass, bool first_pass, class Sums>
  TALU_KERNEL_INLINE void run_unrolled(int first, Cursor& cursor, const Constants& constants,
                                       Sums& sums) const {
    const bool in_smem = kReusedOperands && first < launch_.cached_iterations;
    // A predicated load into an undefined register would keep it live from the kernel's entry.
    Vectors vectors[kUnroll] = {};
    Offsets offsets[kUnroll];
    get_offsets<first_pass>(first, cursor, offsets);
    if (in_smem) {
      load_unrolled<Pass, first_pass, true>(first, offsets, vectors);
    } else {
      load_unrolled<Pass, first_pass, false>(first, offsets, vectors);
    }
    TALU_UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      const int iteration = get_iteration<first_pass>(first, i);
      if (iteration >= iterations_) continue;
      vectors[i].template map_and_store<Pass>(params_, offsets[i], constants, sums);
      TALU_UNROLL
      for (int operand = 0; operand < kNumOperands; ++operand) {
        if (first_pass && contains(kReusedOperands, operand) && in_smem) {
          vectors[i].store_cached(get_cache_slot(iteration, operand), operand);
        }
      }
    }
  }

  // The elements before and after each run's vectors, one per worker and iteration. They need no
  // more iterations than the vectors do, or one.
  template <class Pass, class Sums>
  TALU_KERNEL_INLINE void run_peeled(int first, int end, const Constants& constants,
                                     Sums& sums) const {
    if constexpr (!kInterleaved && vec_size > 1 && !kIsPooling<Op>) {
      if (launch_.peeled == 0) return;
      const Position position = get_position();
      const auto [outer, channels, inner] = params_.geometry;
      const unsigned count = position.is_idle ? 0 : unsigned(outer) * launch_.peeled;
      const unsigned workers = launch_.workers_per_block * launch_.splits;
      const unsigned head = unsigned(-position.in_row * inner) % vec_size;
      TALU_NO_UNROLL
      for (unsigned i = position.worker + first * workers; first < end && i < count;
           ++first, i += workers) {
        const unsigned row = i / launch_.peeled, column = i - row * launch_.peeled;
        const int64_t offset =
            ((block_.sample * outer + row) * channels + position.in_row) * inner + column +
            (column < head ? 0 : launch_.run_vectors * vec_size);
        OperandVectors<T, 1> elements;
        TALU_UNROLL
        for (int operand = 0; operand < kNumOperands; ++operand) {
          if (!contains(Pass::kReads, operand)) continue;
          elements.template load<Pass>(params_, operand, {offset, offset}, false);
        }
        elements.template map_and_store<Pass>(params_, {offset, offset}, constants, sums);
      }
    }
  }

  template <class Sums>
  TALU_KERNEL_INLINE void add_to_scratch(Sums& sums, bool overwrite) const {
    const SmemLayout& smem = launch_.smem;
    const Position position = get_position();
    unsigned group = position.worker_in_block;
    if (smem.uses_shuffles) {
      for (unsigned distance = kWarpSize / 2; distance >= launch_.threads_per_tile; distance /= 2) {
        TALU_UNROLL
        for (int i = 0; i < kChannelsPerThread * Op::kNumSums; ++i) {
          Scalar& sum = sums[i / Op::kNumSums][i % Op::kNumSums];
          sum += shuffle_xor(sum, distance);
        }
      }
      if (thread_index() % kWarpSize >= launch_.threads_per_tile) return;
      group = thread_index() / kWarpSize;
    }
    if (group >= unsigned(smem.groups)) return;
    Scalar* columns =
        block_.scratch() + group * smem.tile_columns + position.in_tile * kChannelsPerThread;
    TALU_UNROLL
    for (int k = 0; k < Op::kNumSums; ++k) {
      TALU_UNROLL
      for (int i = 0; i < kChannelsPerThread; ++i) {
        Scalar& total = columns[k * smem.groups * smem.tile_columns + i];
        total = overwrite ? sums[i][k] : total + sums[i][k];
      }
    }
  }

  const KernelParams& params_;
  const LaunchParams& launch_;
  const Block<Scalar>& block_;
  Cursor start_;
  int iterations_;
};

}  // namespace talu::cuda
