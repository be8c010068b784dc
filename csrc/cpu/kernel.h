// The inner loop: whole blocks of a tile through one pass. Only this is compiled for every op.
//
// A sweep takes a few rows together, so that a segment's sums stay in registers across them. The
// order of the blocks, for sweeps of 2 rows and segments of 2 blocks and 1 block:
//
//   row 0   | 0  2 |  4 |
//   row 1   | 1  3 |  5 |
//   row 2   | 6  8 | 10 |
//   row 3   | 7  9 | 11 |
#pragma once

#include "cpu/tile.h"

namespace talu::cpu::TALU_ISA {

// The prefetch distance within a row.
inline constexpr int64_t kPrefetchElements = 512;

template <class Math>
struct KernelArgs {
  // A dense operand points to the first row of the tile.
  typename Math::Storage* operands[kNumOperands];
  int64_t row_count, row_stride, rows_per_sweep, blocks_per_row;
  // For the strided operands: the offset of each block, in row-major order.
  const int64_t* block_offsets;
  // In elements. `remaining` counts those from the tile's first to the tensor's end.
  int64_t prefetch_distance, strided_prefetch_distance, remaining;
};

// `offset` is that of the dense operands.
template <class Math, class Pass, class Value = typename Math::Value>
TALU_INLINE void map_block(const KernelArgs<Math>& args, int64_t offset, int64_t strided_offset,
                           const Value* constants, Value* sums) {
  using T = typename Math::Storage;
  Value elements[kNumOperands];
  T* addresses[kNumOperands];
  TALU_UNROLL
  for (int i = 0; i < kNumOperands; ++i) {
    if (!contains(Pass::kReads | Pass::kWrites, i)) continue;
    const bool strided = contains(Pass::kStridedOperands, i);
    addresses[i] = args.operands[i] + (strided ? strided_offset : offset);
    // In integers, since the address may lie past the end of the tensor.
    const int64_t distance = strided ? args.strided_prefetch_distance : args.prefetch_distance;
    const uintptr_t ahead = uintptr_t(addresses[i]) + distance * sizeof(T);
    TALU_UNROLL
    for (size_t line = 0; line < Math::kBlockSize * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
    if (contains(Pass::kReads, i)) elements[i] = load(addresses[i]);
  }
  // All loads precede all stores, so an output may alias an input.
  Pass::map(constants, elements, sums);
  TALU_UNROLL
  for (int i = 0; i < kNumOperands; ++i) {
    if (contains(Pass::kWrites, i)) store(addresses[i], elements[i]);
  }
}

template <class Math, class Pass>
void run_kernel(const KernelArgs<Math>& args_in_memory, Tile<Math>& tile) {
  using Value = typename Math::Value;
  static_assert(Pass::kNumConstants <= kMaxConstants && Pass::kNumSums <= kMaxAccumulators);
  static_assert((Pass::kReads | Pass::kWrites) >> kNumOperands == 0);

  // A copy, which the loop's stores cannot alias.
  KernelArgs<Math> args = args_in_memory;
  const Segment* const segments_end = tile.segments_end;
  for (int64_t row = 0; row < args.row_count; row += args.rows_per_sweep) {
    const int64_t sweep_length = min(args.rows_per_sweep, args.row_count - row) * args.row_stride;
    const int64_t* block_offsets = args.block_offsets + row * args.blocks_per_row;
    int64_t top = row * args.row_stride;
    // Past the last row lie unmapped pages, where every prefetch would walk the page table.
    if (top + sweep_length - args.row_stride + args.prefetch_distance >= args.remaining) {
      args.prefetch_distance = min(args.prefetch_distance, kPrefetchElements);
      args.strided_prefetch_distance = min(args.strided_prefetch_distance, 2 * kPrefetchElements);
    }
    for (const Segment* segment = tile.segments; segment != segments_end; ++segment) {
      const int64_t lane = segment->lane, end = top + segment->block_count * Math::kBlockSize;
      Value sums[Pass::kNumSums + 1] = {};
      do {
        const int64_t* block_offset = block_offsets++;
        int64_t offset = top;
        do {
          Value constants[Pass::kNumConstants];
          TALU_UNROLL
          for (int k = 0; k < Pass::kNumConstants; ++k) {
            constants[k] = load(tile.constants[k] + lane);
          }
          map_block<Math, Pass>(args, offset, Pass::kStridedOperands ? *block_offset : 0, constants,
                                sums);
          block_offset += args.blocks_per_row;
        } while ((offset += args.row_stride) != top + sweep_length);
      } while ((top += Math::kBlockSize) != end);
      TALU_UNROLL
      for (int k = 0; k < Pass::kNumSums; ++k) {
        store(tile.sums[k] + lane, load(tile.sums[k] + lane) + sums[k]);
      }
    }
  }
}

// A pass behind a pointer, so that the code around its kernel is compiled once per dtype.
template <class Math>
struct PassInfo {
  void (*kernel)(const KernelArgs<Math>&, Tile<Math>&) = nullptr;
  int sum_count = 0;
  // Bit masks, of operands and of constants.
  unsigned reads = 0, writes = 0, strided_operands = 0, used_constants = 0;
};

template <class Math, class Pass>
TALU_INLINE PassInfo<Math> make_pass_info() {
  constexpr unsigned kStrided = Pass::kStridedOperands & (Pass::kReads | Pass::kWrites);
  return {run_kernel<Math, Pass>, Pass::kNumSums, Pass::kReads, Pass::kWrites, kStrided};
}

}  // namespace talu::cpu::TALU_ISA
