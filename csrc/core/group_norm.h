// GroupNorm is BatchNorm's stages over (sample, channel), with one step between reduce and
// finalize, where SyncBatchNorm has its collective: it merges the sync buffer's columns within each
// group.
//
//                 sample 0           sample 1
//   columns    | c0 c1 | c2 c3 || c0 c1 | c2 c3 |
//   tasks      |   0   |   1   ||   2   |   3   |   then, in backward, one task per channel
//
// `Lanes` share a task: {index, count}, and sum(double), which returns the total to every lane.
#pragma once

#include "core/channel_array.h"

namespace talu {

struct GroupParams {
  int64_t sample_count, channels, group_count;
  // Both are [kSyncBufferRows, sample_count * channels]. Without `merged` no group is merged.
  double *sums, *merged = nullptr;

  bool is_backward = false;
  // The rest is for backward. `scale` and `alpha_sums` have one value per column.
  ChannelArray scale;
  const double* alpha_sums = nullptr;
  ChannelArray grad_weight, grad_bias, grad_alpha;

  TALU_INLINE int64_t count_columns() const { return sample_count * channels; }
  TALU_INLINE int64_t count_merge_tasks() const { return merged ? sample_count * group_count : 0; }
  TALU_INLINE int64_t count_tasks() const {
    return count_merge_tasks() + (is_backward ? channels : 0);
  }
};

// The call of `params.op` that fills `groups.sums`. If no group is merged, it is the only one.
TALU_INLINE KernelParams make_first_call(KernelParams params, const GroupParams& groups) {
  params.stages = groups.merged ? kReduce | kFinalize : kAllStages;
  params.sync_buffer = groups.merged || groups.is_backward ? groups.sums : nullptr;
  return params;
}

TALU_INLINE KernelParams make_second_call(KernelParams params, const GroupParams& groups) {
  params.stages = kFinalize | kApply;
  params.sync_buffer = groups.merged;
  params.grad_alpha = {};  // The first call has stored it.
  return params;
}

// Each step over the whole tensor. `run_tasks()` runs all the tasks of `groups`.
template <class Run, class RunTasks>
void run_group_stages(const KernelParams& params, const GroupParams& groups, Run run,
                      RunTasks run_tasks) {
  if (params.count_channels() > 0) run(make_first_call(params, groups));
  if (groups.count_tasks() > 0) run_tasks();
  if (params.count_channels() > 0 && groups.merged) run(make_second_call(params, groups));
}

// Forward merges each column's mean and M2. Backward adds its two sums, each times its scale.
template <class Math, class Lanes>
TALU_KERNEL_INLINE void merge_group(const GroupParams& params, int64_t group, Lanes lanes) {
  const int64_t size = params.channels / params.group_count, row = params.count_columns();
  const int64_t begin = group * size, end = begin + size;
  const double *first_row = params.sums + row, *second_row = first_row + row;
  const double column_count = params.sums[begin];
  double first = 0, second = 0;
  if (params.is_backward) {
    for (int64_t i = begin + lanes.index; i < end; i += lanes.count) {
      const double scale = load_channel<Math, double>(params.scale, i);
      first += scale * first_row[i];
      second += scale * second_row[i];
    }
    first = lanes.sum(first);
  } else {
    for (int64_t i = begin + lanes.index; i < end; i += lanes.count) first += first_row[i];
    first = lanes.sum(first) / double(size);
    for (int64_t i = begin + lanes.index; i < end; i += lanes.count) {
      second += second_row[i] + column_count * (first_row[i] - first) * (first_row[i] - first);
    }
  }
  second = lanes.sum(second);
  for (int64_t i = begin + lanes.index; i < end; i += lanes.count) {
    params.merged[i] = column_count * double(size);
    params.merged[row + i] = first;
    params.merged[2 * row + i] = second;
  }
}

// Stores the sum over the samples of a channel's `terms`.
template <class Math, class Lanes>
TALU_KERNEL_INLINE void sum_over_samples(const GroupParams& params, const double* terms,
                                         const ChannelArray& grad, int64_t channel, Lanes lanes) {
  if (!grad.data) return;
  double total = 0;
  for (int64_t sample = lanes.index; sample < params.sample_count; sample += lanes.count) {
    total += terms[sample * params.channels + channel];
  }
  total = lanes.sum(total);
  if (lanes.index == 0) store_channel<Math>(grad, channel, total);
}

// Only the conversions of `Math` are used, so that of any dtype will do.
template <class Math, class Lanes>
TALU_KERNEL_INLINE void run_group_task(const GroupParams& params, int64_t task, Lanes lanes) {
  const int64_t channel = task - params.count_merge_tasks(), row = params.count_columns();
  if (channel < 0) return merge_group<Math>(params, task, lanes);
  sum_over_samples<Math>(params, params.sums + row, params.grad_bias, channel, lanes);
  sum_over_samples<Math>(params, params.sums + 2 * row, params.grad_weight, channel, lanes);
  sum_over_samples<Math>(params, params.alpha_sums, params.grad_alpha, channel, lanes);
}

}  // namespace talu
