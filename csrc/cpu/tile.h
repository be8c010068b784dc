// The per-channel state of a range of columns, laid out by vector lane.
//
// The loop advances by blocks. A block that spans channels has a slot of its own, with each lane's
// constants and sums. Consecutive blocks within one channel share a slot. For blocks of 4 and
// channels a, b, c with 14 columns each:
//
//   columns    aaaa aaaa aaaa aabb bbbb bbbb bbbb cccc cccc ...
//   segments   |--- 3 ------| |1 | |--- 3 ------| |--- 2 -|
//   slots      aaaa           aabb bbbb           cccc
//
// So NHWC (a slot per block) and NCHW (a slot per channel) take the same loop, and a short run of
// one channel wastes no lanes.
#pragma once

#include "core/functor.h"
#include "cpu/math.h"

namespace talu::cpu::TALU_ISA {

// The capacity of a tile's slots, chosen so that they stay in the L1 cache.
inline constexpr int64_t kTileLanes = 512;

// A sum is taken in the arithmetic type on two levels, first over a segment and then over segments.
// Each level takes this many terms before the sum moves to a double.
inline constexpr int64_t kTermsPerLevel = 16;

// One row per constant or sum, with a column for each channel from `first_channel` on.
template <class T>
struct ChannelTable {
  T* data;
  int64_t first_channel, row_length;

  TALU_INLINE T& at(int row, int64_t channel) const {
    return data[row * row_length + (channel - first_channel)];
  }
};

// Consecutive blocks that use the slot at `lane`.
struct Segment {
  int32_t lane, block_count;
};

template <class Math>
class Tile {
 public:
  using Scalar = typename Math::Scalar;
  static constexpr int64_t kBlockSize = Math::kBlockSize, kSlots = kTileLanes / kBlockSize;
  static constexpr int64_t kMaxColumns = kTermsPerLevel * kTermsPerLevel * kBlockSize;
  static_assert(kTileLanes % (2 * kBlockSize) == 0 && kTileLanes <= kMaxColumns);

  // The most columns that fit wherever they start: a channel takes up to two slots.
  static int64_t get_max_columns(int64_t inner) {
    const int64_t columns = (kSlots / 2 - 1) * min(inner, kMaxColumns) / kBlockSize * kBlockSize;
    return min(max(columns, kTileLanes), kMaxColumns);
  }

  // Column c has the channel c / inner % channels.
  Tile(int64_t channels, int64_t inner, int64_t first_column, int64_t column_count)
      : channel_per_lane_(inner == 1) {
    int64_t channel = first_column / inner % channels, position = first_column % inner;
    int64_t lane = 0, max_blocks_per_slot = 1;
    Segment* segment = segments;
    Run* run = runs_;
    for (; column_count > 0; position = 0) {
      int64_t length = min(column_count, inner == 1 ? channels - channel : inner - position);
      const int64_t first_lane = lane, next_channel = channel + (inner == 1 ? length : 1);
      column_count -= length;
      // The run completes the open block, and then starts new ones.
      const int64_t head = min(length, -lane & (kBlockSize - 1));
      for (lane += head, length -= head; length > 0;) {
        const int64_t block_count = inner == 1 ? 1 : max(length / kBlockSize, 1);
        max_blocks_per_slot = max(max_blocks_per_slot, block_count);
        for (int64_t remaining = block_count; remaining > 0; remaining -= kTermsPerLevel) {
          *segment++ = {int32_t(lane), int32_t(min(remaining, kTermsPerLevel))};
        }
        lane += min(length, kBlockSize);
        length -= block_count * kBlockSize;
      }
      *run++ = {channel, lane - first_lane};
      channel = next_channel == channels ? 0 : next_channel;
    }
    segments_end = segment;
    runs_end_ = run;
    lane_count_ = lane;
    max_blocks_per_slot_ = max_blocks_per_slot;
  }
  Tile(const Tile&) = delete;

  // Loads the rows in `mask`.
  void load_constants(ChannelTable<Scalar> table, unsigned mask) {
    const Run* const runs_end = runs_end_;
    for (; mask; mask &= mask - 1) {
      const int k = __builtin_ctz(mask);
      Scalar* target = constants[k];
      for (const Run* run = runs_; run != runs_end; ++run) {
        const Scalar* source = &table.at(k, run->channel);
        const int64_t count = run->lane_count;
        if (channel_per_lane_) {
          for (int64_t i = 0; i < count; ++i) target[i] = source[i];
        } else {
          // The next run, or the padding, overwrites the excess.
          const auto value = broadcast(*source);
          for (int64_t i = 0; i < count; i += kVectorLanes<Scalar>) store_vector(target + i, value);
        }
        target += count;
      }
      store(target, Math::constant(0));
    }
  }

  void clear_sums(int sum_count) {
    const int64_t lane_count = lane_count_;
    for (int k = 0; k < sum_count; ++k) {
      for (int64_t i = 0; i < lane_count; i += kBlockSize) store(sums[k] + i, Math::constant(0));
    }
  }

  // Several rows amortize the set-up of short segments, if the sums can take their terms.
  int64_t get_rows_per_sweep(int64_t preferred_rows) const {
    return max_blocks_per_slot_ * preferred_rows <= kTermsPerLevel ? preferred_rows : 1;
  }

  // How many sweeps the sums can take before flush_sums.
  int64_t get_sweeps_per_flush() const {
    return kTermsPerLevel / ceil_div(max_blocks_per_slot_, kTermsPerLevel);
  }

  void flush_sums(int sum_count) {
    for (int k = 0; k < sum_count; ++k) {
      for (int64_t block = 0; block < lane_count_; block += kBlockSize) {
        double* totals = totals_[k] + block;
        const Scalar* terms = sums[k] + block;
        if (has_totals_) {
          for (int i = 0; i < kBlockSize; ++i) totals[i] += terms[i];
        } else {
          for (int i = 0; i < kBlockSize; ++i) totals[i] = terms[i];
        }
      }
    }
    has_totals_ = true;
  }

  // Adds the flushed sums to `table`.
  void add_totals(ChannelTable<double> table, int sum_count) const {
    for (int k = 0; k < sum_count; ++k) {
      const double* source = totals_[k];
      for (const Run* run = runs_; run != runs_end_; source += run++->lane_count) {
        double* target = &table.at(k, run->channel);
        if (channel_per_lane_) {
          for (int64_t i = 0; i < run->lane_count; ++i) target[i] += source[i];
        } else {
          *target += sum_lanes(source, run->lane_count);
        }
      }
    }
  }

  // The padding also keeps the rows from competing for the same cache sets.
  alignas(64) Scalar constants[kMaxConstants][kTileLanes + kBlockSize];
  alignas(64) Scalar sums[kMaxAccumulators][kTileLanes + kBlockSize];
  Segment segments[kSlots + kTermsPerLevel];
  const Segment* segments_end;

 private:
  // Consecutive lanes of one channel or, with channel_per_lane_, of consecutive channels.
  struct Run {
    int64_t channel, lane_count;
  };

  static TALU_INLINE double sum_lanes(const double* values, int64_t count) {
    constexpr int kLanes = kVectorLanes<double>;
    double sum = 0;
    if (count >= kLanes) {
      Doubles vector_sum{};
      for (; count >= kLanes; count -= kLanes, values += kLanes) vector_sum += load_vector(values);
      for (int i = 0; i < kLanes; ++i) sum += vector_sum[i];
    }
    // A constant bound, so that the compiler does not try to vectorize the remainder.
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i < count) sum += values[i];
    }
    return sum;
  }

  alignas(64) double totals_[kMaxAccumulators][kTileLanes];
  Run runs_[kTileLanes / 2 + 1];
  const Run* runs_end_;
  int64_t lane_count_, max_blocks_per_slot_;
  bool channel_per_lane_, has_totals_ = false;
};

}  // namespace talu::cpu::TALU_ISA
