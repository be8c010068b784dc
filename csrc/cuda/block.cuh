// A block's tile and split, its shared memory, and the reductions within and across blocks. Every
// sum has a fixed order, so results are bitwise reproducible.
#pragma once

#include <cmath>

#include "core/functor.h"
#include "cuda/launch.h"
#include "cuda/platform.cuh"

namespace talu::cuda {

// A sum with its rounding error (Knuth's TwoSum). In float it is as accurate as a sum in double,
// which most GPUs run at 1/64 of the rate. A double needs no compensation.
template <class T>
struct CompensatedSum {
  T sum = 0, error = 0;

  TALU_KERNEL_INLINE void add(T term) {
    const T previous = sum;
    sum += term;
    if constexpr (sizeof(T) < sizeof(double)) {
      const T added = sum - previous;
      error += (previous - (sum - added)) + (term - added);
    }
  }

  // Combines the sums of each aligned group of `group_size` lanes.
  TALU_KERNEL_INLINE void warp_reduce_sum(int group_size) {
    for (int distance = group_size / 2; distance > 0; distance /= 2) {
      if constexpr (sizeof(T) < sizeof(double)) error += shuffle_xor(error, distance);
      add(shuffle_xor(sum, distance));
    }
  }

  // The error of an infinite sum is NaN.
  TALU_KERNEL_INLINE double get_total() const { return double(sum) + (error == error ? error : 0); }
};

// Sums load(i) for i = first, first + stride, ... below `count`, with several loads in flight.
template <class T, int unroll, class Load>
TALU_KERNEL_INLINE CompensatedSum<T> sum_strided(unsigned first, unsigned stride, unsigned count,
                                                 Load load) {
  CompensatedSum<T> total;
  TALU_NO_UNROLL
  for (unsigned start = first; start < count; start += unroll * stride) {
    T terms[unroll];
    TALU_UNROLL
    for (int i = 0; i < unroll; ++i) {
      terms[i] = start + i * stride < count ? load(start + i * stride) : 0;
    }
    TALU_UNROLL
    for (int i = 0; i < unroll; ++i) total.add(terms[i]);
  }
  return total;
}

template <class Scalar>
struct Block {
  const LaunchParams& launch;
  unsigned index, sample = 0, tile, split;

  // Consecutive blocks take consecutive memory.
  TALU_KERNEL_INLINE explicit Block(const LaunchParams& launch)
      : launch(launch), index(launch.reversed ? block_count() - 1 - block_index() : block_index()) {
    if (launch.samples > 1) sample = index / (launch.tiles * launch.splits);
    const unsigned in_sample = index - sample * launch.tiles * launch.splits;
    split = launch.tiles == 1 ? in_sample : in_sample / launch.tiles;
    tile = in_sample - split * launch.tiles;
  }

  // Of the tile's channel `channel_index`: replica * channels + channel. See Tiling.
  TALU_KERNEL_INLINE int64_t get_replicated_channel(unsigned channel_index) const {
    return int64_t(tile) * launch.smem.tile_channels + channel_index;
  }

  // There are at most 8 replicas, so a loop is cheaper than a 64-bit division.
  TALU_KERNEL_INLINE int64_t get_channel(unsigned channel_index) const {
    int64_t channel = get_replicated_channel(channel_index);
    TALU_NO_UNROLL
    while (channel >= launch.channels) channel -= launch.channels;
    return channel;
  }

  // Whether this block stores the results of the tile's channel `channel_index`.
  TALU_KERNEL_INLINE bool owns_channel(unsigned channel_index) const {
    return split == 0 && get_replicated_channel(channel_index) < launch.channels;
  }

  // See SmemLayout.
  TALU_KERNEL_INLINE double* totals() const { return reinterpret_cast<double*>(shared_memory()); }

  TALU_KERNEL_INLINE Scalar* constants(int channel_index, int num_constants) const {
    return reinterpret_cast<Scalar*>(shared_memory() + launch.smem.constants_offset) +
           channel_index * get_constants_stride(num_constants);
  }

  TALU_KERNEL_INLINE Scalar* scratch() const {
    return reinterpret_cast<Scalar*>(shared_memory() + launch.smem.scratch_offset);
  }

  // Reduces the scratch to this block's totals, and stores them for the channels' other blocks.
  TALU_KERNEL_INLINE void block_reduce_sum(int num_sums, bool shared_alpha) const {
    const unsigned channels = launch.smem.tile_channels, run = launch.channel_columns;
    // One sum's scratch is [group and folded row, channel, run].
    const unsigned sum_size = launch.smem.groups * launch.smem.tile_columns;
    sync_block();
    reduce_to_totals<2>(num_sums * channels, sum_size / channels, [&](unsigned total_index) {
      const Scalar* first =
          scratch() + total_index / channels * sum_size + total_index % channels * run;
      return [=](unsigned i) { return first[i + (run == 1 ? i : i / run) * (channels - 1) * run]; };
    });
    TALU_NO_UNROLL
    for (unsigned i = thread_index(); launch.partial_terms > 1 && i < num_sums * channels;
         i += thread_count()) {
      const int64_t channel = get_replicated_channel(i % channels);
      if (channel >= launch.replicated_channels) continue;
      partials(num_sums, i / channels)[split * launch.replicated_channels + channel] =
          Scalar(totals()[i]);
    }
    if (shared_alpha && thread_index() < kWarpSize) {
      auto total = sum_strided<double, 1>(thread_index(), kWarpSize, channels, [&](unsigned i) {
        return totals()[kAlphaSum * channels + i];
      });
      total.warp_reduce_sum(kWarpSize);
      if (thread_index() == 0) launch.alpha_partials[index] = total.sum;
    }
  }

  // Replaces the totals with those of all the splits and replicas of this tile's channels.
  TALU_KERNEL_INLINE void reduce_partials(int num_sums) const {
    const unsigned channels = launch.smem.tile_channels;
    const int64_t stride = launch.channels;
    reduce_to_totals<12>(num_sums * channels, launch.partial_terms, [&](unsigned total_index) {
      const Scalar* first =
          partials(num_sums, total_index / channels) + get_channel(total_index % channels);
      return [=](unsigned i) { return load_from_l2(first + i * stride); };
    });
  }

  // Returns, in thread 0, the sum of all blocks' partial sums for a shared alpha.
  TALU_KERNEL_INLINE double reduce_grad_alpha() const {
    auto thread_sum =
        sum_strided<double, 2>(thread_index(), thread_count(), launch.partial_blocks,
                               [&](unsigned i) { return load_from_l2(launch.alpha_partials + i); });
    thread_sum.warp_reduce_sum(kWarpSize);
    double* warp_sums = reinterpret_cast<double*>(scratch());
    if (thread_index() % kWarpSize == 0) warp_sums[thread_index() / kWarpSize] = thread_sum.sum;
    sync_block();
    const unsigned warps = thread_index() == 0 ? thread_count() / kWarpSize : 0;
    return sum_strided<double, 1>(0, 1, warps, [&](unsigned i) { return warp_sums[i]; }).sum;
  }

 private:
  TALU_KERNEL_INLINE Scalar* partials(int num_sums, unsigned sum) const {
    return static_cast<Scalar*>(launch.partials) +
           (int64_t(sample) * num_sums + sum) * launch.partial_terms * launch.channels;
  }

  // Sets totals()[t] to the sum of make_loader(t)(i) for i < num_terms, a group of lanes for each.
  template <int unroll, class MakeLoader>
  TALU_KERNEL_INLINE void reduce_to_totals(unsigned num_totals, unsigned num_terms,
                                           MakeLoader make_loader) const {
    int log2_group_size = 0;
    while (log2_group_size < 5 && (num_totals << (log2_group_size + 1)) <= thread_count()) {
      ++log2_group_size;
    }
    const unsigned group_size = 1 << log2_group_size, group_rank = thread_index() % group_size;
    // A warp with no total to sum goes straight to the barrier.
    const unsigned warp_start = thread_index() / kWarpSize * kWarpSize >> log2_group_size;
    TALU_NO_UNROLL
    for (unsigned first = 0; first + warp_start < num_totals;
         first += thread_count() >> log2_group_size) {
      const unsigned total_index = first + (thread_index() >> log2_group_size);
      const bool is_active = total_index < num_totals;
      auto total = sum_strided<Scalar, unroll>(group_rank, group_size, is_active ? num_terms : 0,
                                               make_loader(is_active ? total_index : 0));
      total.warp_reduce_sum(group_size);
      if (is_active && group_rank == 0) totals()[total_index] = total.get_total();
    }
    sync_block();
  }
};

}  // namespace talu::cuda
