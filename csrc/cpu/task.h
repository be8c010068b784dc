// Runs one pass on one task, by presenting its elements to the kernel as whole contiguous blocks.
//
// Operands that are not in that form are staged: copied through a buffer. The last columns of a
// row are padded there to a block. Every element thus takes the same instructions, so that no
// result depends on its position.
#pragma once

#include "cpu/kernel.h"
#include "cpu/partition.h"
#include "cpu/strided.h"

namespace talu::cpu::TALU_ISA {

// Per operand. A tile with strided operands has at most this many columns.
inline constexpr int64_t kStagingElements = kTileLanes;

template <class Math>
class TaskRunner {
 public:
  using T = typename Math::Storage;
  using Scalar = typename Math::Scalar;

  // The tables are those of the task's group, and count the channels within `sample`.
  TaskRunner(const KernelParams& params, const Partition& partition, const PassInfo<Math>& pass,
             int64_t sample, ChannelTable<Scalar> constants, ChannelTable<double> partials)
      : params_(params),
        partition_(partition),
        pass_(pass),
        sample_offset_(sample * partition.size),
        constants_(constants),
        partials_(partials),
        layout_(params.gaps) {}

  // Stores the sums over `region` in the partials.
  void run(Region region) const {
    const int64_t partial_count = pass_.sum_count * partials_.row_length;
    for (int64_t i = 0; i < partial_count; ++i) partials_.data[i] = 0;
    const int64_t last_row = region.first_row + region.row_count - 1;
    const int64_t last_row_columns = partition_.size - get_index(last_row, region.first_column);
    if (last_row_columns < region.column_count) {
      --region.row_count;
      run_region({last_row, 1, region.first_column, last_row_columns});
    }
    run_region(region);
  }

 private:
  static constexpr int64_t kBlockSize = Math::kBlockSize;
  static constexpr int64_t kMaxBlockOffsets = 256;
  static_assert(kStagingElements <= kMaxBlockOffsets * kBlockSize);

  // The padding keeps the buffers from competing for the same cache sets.
  static constexpr int64_t kBufferStride = kStagingElements + 64 / sizeof(T);
  using Buffers = T[kNumOperands * kBufferStride];

  int64_t get_index(int64_t row, int64_t column) const { return row * partition_.columns + column; }
  T* get_operand(int operand) const {
    return static_cast<T*>(params_.operands[operand]) + sample_offset_;
  }

  void run_region(Region region) const {
    if (region.row_count <= 0 || region.column_count <= 0) return;
    const int64_t remainder = region.column_count % kBlockSize;
    region.column_count -= remainder;
    if (region.column_count > 0) run_tile(region);
    region.first_column += region.column_count;
    region.column_count = remainder;
    if (remainder > 0) run_tile(region);
  }

  // The region has whole blocks, or less than one.
  __attribute__((noinline)) void run_tile(const Region& region) const {
    Tile<Math> tile(partition_.channels, partition_.inner, region.first_column,
                    region.column_count);
    tile.load_constants(constants_, pass_.used_constants);
    int64_t rows_per_flush =
        pass_.sum_count ? get_rows_per_sweep(tile) * tile.get_sweeps_per_flush() : region.row_count;
    // Staging may pass the kernel one row at a time, which makes every row a sweep.
    if (pass_.strided_operands) rows_per_flush = min(rows_per_flush, kTermsPerLevel);
    for (int64_t row = 0; row < region.row_count; row += rows_per_flush) {
      tile.clear_sums(pass_.sum_count);
      run_rows(tile, get_index(region.first_row + row, region.first_column),
               min(rows_per_flush, region.row_count - row), region.column_count);
      tile.flush_sums(pass_.sum_count);
    }
    tile.add_totals(partials_, pass_.sum_count);
  }

  // `index` is that of the first element. Calls the kernel on as many rows as the buffers can hold.
  void run_rows(Tile<Math>& tile, int64_t index, int64_t row_count, int64_t column_count) const {
    const unsigned operands = pass_.reads | pass_.writes, strided = pass_.strided_operands;
    const bool padded = column_count < kBlockSize;
    const int64_t columns = partition_.columns, padded_columns = max(column_count, kBlockSize);
    const bool aligned = (index | (row_count > 1 ? columns : 0)) % kBlockSize == 0;
    const bool direct =
        layout_.is_dense() || (aligned && layout_.has_contiguous_blocks(kBlockSize));
    const unsigned staged = padded ? operands : direct ? 0 : strided;
    const int64_t rows_per_call = staged    ? kStagingElements / padded_columns
                                  : strided ? kMaxBlockOffsets * kBlockSize / column_count
                                            : row_count;

    alignas(64) Buffers buffers;
    int64_t block_offsets[kMaxBlockOffsets];
    KernelArgs<Math> args;
    args.row_stride = padded ? kBlockSize : columns;
    args.rows_per_sweep = get_rows_per_sweep(tile);
    args.blocks_per_row = padded_columns / kBlockSize;
    args.block_offsets = block_offsets;
    args.prefetch_distance = padded ? 0 : get_prefetch_distance(column_count, args.rows_per_sweep);
    args.strided_prefetch_distance = staged ? 0 : 2 * args.prefetch_distance;
    for (; row_count > 0; row_count -= rows_per_call, index += rows_per_call * columns) {
      args.row_count = min(rows_per_call, row_count);
      args.remaining = partition_.size - index;
      const int64_t element_count = args.row_count * padded_columns;
      for (unsigned remaining = operands; remaining; remaining &= remaining - 1) {
        const int i = __builtin_ctz(remaining);
        args.operands[i] = contains(staged, i)    ? buffers + i * kBufferStride
                           : contains(strided, i) ? get_operand(i)
                                                  : get_operand(i) + index;
        if (!padded || !contains(pass_.reads, i)) continue;
        for (int64_t block = 0; block < element_count; block += kBlockSize) {
          __builtin_memset(args.operands[i] + block, 0, kBlockSize * sizeof(T));
        }
      }
      if (strided & staged) {
        for (int64_t i = 0; i < element_count / kBlockSize; ++i) block_offsets[i] = i * kBlockSize;
      } else if (strided) {
        locate_blocks(index, args.row_count, column_count, block_offsets);
      }
      stage<Direction::kToBuffer>(staged & pass_.reads, buffers, index, args.row_count,
                                  column_count);
      pass_.kernel(args, tile);
      stage<Direction::kFromBuffer>(staged & pass_.writes, buffers, index, args.row_count,
                                    column_count);
    }
  }

  // More than 4 rows defeat the hardware prefetcher. Rows that are a multiple of 4 KiB apart
  // compete for one set of the L1 cache.
  int64_t get_rows_per_sweep(const Tile<Math>& tile) const {
    return tile.get_rows_per_sweep(partition_.columns * sizeof(T) % 4096 == 0 ? 2 : 4);
  }

  // A short row ends before a prefetch within it could help, so that goes to a later row.
  int64_t get_prefetch_distance(int64_t column_count, int64_t rows_per_sweep) const {
    if (rows_per_sweep > 1) return rows_per_sweep * partition_.columns;
    if (column_count == partition_.columns || column_count > 2 * kPrefetchElements) {
      return kPrefetchElements;
    }
    return ceil_div(kPrefetchElements / 2, column_count) * partition_.columns;
  }

  // Calls visit(panel, offset in the buffer) on panels that cover the rows of the strided operands.
  template <class Visit>
  TALU_INLINE void for_each_panel(int64_t index, int64_t row_count, int64_t column_count,
                                  const Visit& visit) const {
    if (column_count == partition_.columns && column_count >= kBlockSize) {
      column_count *= row_count;
      row_count = 1;
    }
    for (int64_t row = 0; row < row_count; ++row, index += partition_.columns) {
      for (int64_t column = 0; column < column_count;) {
        const Panel panel = layout_.get_panel(index + column, column_count - column);
        visit(panel, row * max(column_count, kBlockSize) + column);
        column += panel.run_count * panel.run_length;
      }
    }
  }

  void locate_blocks(int64_t index, int64_t row_count, int64_t column_count,
                     int64_t* block_offsets) const {
    for_each_panel(index, row_count, column_count, [&](const Panel panel, int64_t) {
      for (int64_t run = 0; run < panel.run_count; ++run) {
        for (int64_t column = 0; column < panel.run_length; column += kBlockSize) {
          *block_offsets++ = panel.offset + run * panel.pitch + column;
        }
      }
    });
  }

  template <Direction direction>
  TALU_INLINE void stage(unsigned operands, T* buffers, int64_t index, int64_t row_count,
                         int64_t column_count) const {
    const unsigned strided = operands & pass_.strided_operands;
    for (unsigned remaining = operands & ~strided; remaining; remaining &= remaining - 1) {
      const int i = __builtin_ctz(remaining);
      copy_panel<direction, false>(
          get_operand(i), buffers + i * kBufferStride, kBufferStride,
          {index, row_count, column_count, partition_.columns, kBlockSize});
    }
    if (!strided) return;
    for_each_panel(index, row_count, column_count, [&](const Panel& panel, int64_t buffer_offset) {
      for (unsigned remaining = strided; remaining; remaining &= remaining - 1) {
        const int i = __builtin_ctz(remaining);
        T *operand = get_operand(i), *buffer = buffers + i * kBufferStride + buffer_offset;
        if (layout_.element_stride() == 1) {
          copy_panel<direction, false>(operand, buffer, kBufferStride, panel);
        } else if (layout_.element_stride() == 2 && contains(remaining, i + 1) &&
                   get_operand(i + 1) == operand + 1) {
          copy_panel<direction, true>(operand, buffer, kBufferStride, panel);
          remaining &= remaining - 1;
        } else {
          copy_panel_by_element<direction>(operand, buffer, layout_.element_stride(), panel);
        }
      }
    });
  }

  const KernelParams& params_;
  const Partition& partition_;
  const PassInfo<Math>& pass_;
  const int64_t sample_offset_;
  const ChannelTable<Scalar> constants_;
  const ChannelTable<double> partials_;
  const StridedLayout layout_;
};

}  // namespace talu::cpu::TALU_ISA
