// Divides a tensor into tasks by its shape alone, so that no result depends on the thread count.
//
// The tensor is a row-major matrix, each of whose columns has one channel. A task is one tile of
// columns in one band of rows. A group is a range of whole channels, with all of their tasks:
//
//               group 0         group 1
//            tile 0  tile 1  tile 0  tile 1
//   band 0  |   0   |   1   |   4   |   5   |
//   band 1  |   2   |   3   |   6   |   7   |
//
// A row is normally [channels, inner]. Short rows are concatenated to fill whole blocks, and a
// single channel is cut into rows. The matrix is then one group, and its last row may be short.
#pragma once

#include "cpu/simd.h"

namespace talu::cpu::TALU_ISA {

// The rows from `first_row` on, and in each the columns from `first_column` on.
struct Region {
  int64_t first_row, row_count, first_column, column_count;
};

class Partition {
 public:
  // `block_size` is a power of two, and divides `max_tile_columns`.
  Partition(Geometry geometry, int64_t block_size, int64_t max_tile_columns)
      : size(geometry.size()), channels(geometry.channels), inner(max(geometry.inner, 1)) {
    // The fewest repetitions of `count` columns that fill whole blocks.
    const auto get_alignment_factor = [&](int64_t count) {
      return block_size / min(count & -count, block_size);
    };
    columns = channels * inner;
    group_channels = channels;
    if (channels == 1) {
      columns = inner = min(max(size, 1), kMinRowColumns);
    } else if (columns < kMinRowColumns) {
      // The set-up cost grows with the columns, so there must be enough rows to amortize it.
      const int64_t factor = get_alignment_factor(columns);
      const int64_t multiple = min(kMinRowColumns / columns, geometry.outer / kMinRows) / factor;
      if (min(factor, geometry.outer) * columns <= block_size * geometry.outer) {
        columns *= factor * max(multiple, 1);
      }
    } else if (inner >= kGroupColumns) {
      group_channels = 1;
    } else {
      const int64_t factor = get_alignment_factor(inner);
      const int64_t multiple = min(max_tile_columns, kGroupColumns) / (factor * inner);
      group_channels = min(factor * max(multiple, 1), channels);
    }
    group_count = ceil_div(channels, group_channels);
    group_columns_ = group_count == 1 ? columns : group_channels * inner;
    tile_count_ = ceil_div(group_columns_, max_tile_columns);
    tile_columns_ = (ceil_div(group_columns_, tile_count_) + block_size - 1) & -block_size;

    row_count_ = ceil_div(size, columns);
    rows_per_task_ = row_count_;
    tasks_per_group = tile_count_;
    if (row_count_ * tile_columns_ <= kTaskElements) return;
    // The set-up of a task is proportional to its slots, of which a channel has about two.
    const int64_t all_rows = row_count_ * tile_count_ * group_count;
    const int64_t rows_per_slot = min(max(all_rows / kMinTasks, kMinRows), 4 * kMinRows);
    const int64_t min_rows =
        max(kTaskElements / tile_columns_, rows_per_slot * min(inner, 2 * block_size) / inner);
    const int64_t max_rows = max(min_rows, min(ceil_div(all_rows, kMaxTasks), kMaxRowsPerTask));
    rows_per_task_ = ceil_div(row_count_, ceil_div(row_count_, max_rows));
    tasks_per_group *= ceil_div(row_count_, rows_per_task_);
  }

  // In the last group, a region may have no columns.
  Region get_region(int64_t group, int64_t task_in_group) const {
    const int64_t first_row = task_in_group / tile_count_ * rows_per_task_;
    const int64_t first_column =
        group * group_columns_ + task_in_group % tile_count_ * tile_columns_;
    const int64_t group_end = min((group + 1) * group_columns_, columns);
    return {first_row, min(rows_per_task_, row_count_ - first_row), first_column,
            min(tile_columns_, group_end - first_column)};
  }

  // Column c has the channel c / inner % channels.
  int64_t size, channels, inner, columns;
  int64_t group_channels, group_count, tasks_per_group;

 private:
  static constexpr int64_t kMinRowColumns = 256, kGroupColumns = 1024, kTaskElements = 16384;
  static constexpr int64_t kMinRows = 32, kMinTasks = 8, kMaxTasks = 256;
  // Bounds the rounding error of a task's sums in float64.
  static constexpr int64_t kMaxRowsPerTask = 512;

  int64_t group_columns_, tile_count_, tile_columns_, row_count_, rows_per_task_;
};

}  // namespace talu::cpu::TALU_ISA
