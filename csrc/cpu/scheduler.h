// Runs an op's stages on the thread pool, and merges the tasks' partial sums in a fixed order.
#pragma once

#include "cpu/op_info.h"
#include "cpu/task.h"

namespace talu::cpu::TALU_ISA {

// Uninitialized memory, on the stack if it is small.
template <class T, int64_t inline_count>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(count > inline_count ? new T[count] : inline_) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != inline_) delete[] data_;
  }
  T* data() const { return data_; }

 private:
  T inline_[inline_count];
  T* data_;
};

// Leaves the sum of the rows in the first. Pairwise, since the error of a running sum grows faster.
inline void sum_rows(double* rows, int64_t row_count, int64_t row_length) {
  while (row_count > 1) {
    const int64_t upper_count = row_count / 2;
    row_count -= upper_count;
    const double* upper = rows + row_count * row_length;
    for (int64_t i = 0; i < upper_count * row_length; ++i) rows[i] += upper[i];
  }
}

template <class Body>
void run_range(const void* body, int64_t begin, int64_t end) {
  (*static_cast<const Body*>(body))(begin, end);
}

template <class Math>
class Scheduler {
 public:
  __attribute__((noinline)) Scheduler(const KernelParams& params, ParallelFor parallel_for)
      : params_(params),
        op_(get_op_info<Math>(params)),
        parallel_for_(parallel_for),
        partition_(params.geometry, Math::kBlockSize,
                   op_.has_strided_operands ? kStagingElements
                                            : Tile<Math>::get_max_columns(params.geometry.inner)),
        group_count_(params.sample_count * partition_.group_count),
        reduces_(op_.reduce.kernel && params.stages & kReduce),
        finalizes_(op_.finalize && params.stages & kFinalize),
        applies_(op_.apply.kernel && params.stages & kApply),
        constants_per_group_(op_.constant_count * partition_.group_channels),
        partials_per_task_(op_.reduce.sum_count * partition_.group_channels),
        partials_per_group_(partials_per_task_ * partition_.tasks_per_group),
        channel_cost_(params.count_channels() * kCostPerChannel),
        pass_cost_(params.sample_count * partition_.size * (op_.has_strided_operands ? 2 : 1)),
        alpha_sums_(params.sums_alpha_across_channels() ? group_count_ : 0) {}

  void run() const {
    // Both schedules give the same results.
    if (partition_.tasks_per_group == 1 || group_count_ >= kMinIndependentGroups) {
      run_parallel(group_count_, get_cost(),
                   [&](int64_t begin, int64_t end) { run_groups(begin, end); });
    } else {
      run_stage_by_stage();
    }
    store_shared_grad_alpha();
  }

  // Each group in turn on this thread, so that its second pass finds its elements in the cache.
  __attribute__((noinline)) void run_groups(int64_t begin, int64_t end) const {
    const int64_t task_count = partition_.tasks_per_group;
    const ConstantScratch constants(constants_per_group_);
    const PartialScratch partials(partials_per_group_);
    for (int64_t index = begin; index < min(end, group_count_); ++index) {
      const Group group = make_group(index, constants.data(), partials.data());
      prepare(group);
      for (int64_t i = 0; reduces_ && i < task_count; ++i) run_task(op_.reduce, group, i);
      if (finalizes_) finalize(group);
      for (int64_t i = 0; applies_ && i < task_count; ++i) run_task(op_.apply, group, i);
    }
  }

  void store_shared_grad_alpha() const {
    if (!finalizes_ || !params_.sums_alpha_across_channels()) return;
    sum_rows(alpha_sums_.data(), group_count_, 1);
    store_channel<Math>(params_.grad_alpha, 0, alpha_sums_.data()[0]);
  }

  template <class Body>
  void run_parallel(int64_t count, int64_t total_cost, const Body& body) const {
    if (count == 1 || total_cost <= kMinCostPerThread) return body(0, count);
    parallel_for_(count, max(1, kMinCostPerThread * count / total_cost), run_range<Body>, &body);
  }

  const Partition& get_partition() const { return partition_; }
  int64_t get_cost() const { return channel_cost_ + pass_cost_; }

  static constexpr int64_t kMinIndependentGroups = 32;

 private:
  using Scalar = typename Math::Scalar;
  using ConstantScratch = Scratch<Scalar, kMaxConstants * kTileLanes>;
  using PartialScratch = Scratch<double, kMaxAccumulators * kTileLanes>;

  // Costs are in elements. Less than kMinCostPerThread is done before another thread would start.
  static constexpr int64_t kMinCostPerThread = 16384, kCostPerChannel = 32;

  // With its tables: one of constants, and one of partial sums per task.
  struct Group {
    int64_t index, sample, index_in_sample;
    Scalar* constants;
    double* partials;
  };

  Group make_group(int64_t index, Scalar* constants, double* partials) const {
    const int64_t sample = params_.sample_count > 1 ? index / partition_.group_count : 0;
    return {index, sample, index - sample * partition_.group_count, constants, partials};
  }

  // For too few groups to occupy the threads.
  __attribute__((noinline)) void run_stage_by_stage() const {
    const int64_t group_count = group_count_, task_count = partition_.tasks_per_group;
    const ConstantScratch constants(group_count * constants_per_group_);
    const PartialScratch partials(group_count * partials_per_group_);
    const auto get_group = [&](int64_t index) {
      return make_group(index, constants.data() + index * constants_per_group_,
                        partials.data() + index * partials_per_group_);
    };
    const auto run_pass = [&](const PassInfo<Math>& pass, bool reversed) {
      run_parallel(group_count * task_count, pass_cost_, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t task = reversed ? begin + end - 1 - i : i;
          run_task(pass, get_group(task / task_count), task % task_count);
        }
      });
    };

    run_parallel(group_count, channel_cost_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) prepare(get_group(i));
    });
    if (reduces_) run_pass(op_.reduce, false);
    if (finalizes_) {
      run_parallel(group_count, channel_cost_, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) finalize(get_group(i));
      });
    }
    // Each thread starts with the tasks that it reduced last, which are still in its cache.
    if (applies_) run_pass(op_.apply, reduces_);
  }

  void prepare(const Group& group) const {
    op_.prepare(params_, count_channels(group), make_table(group, group.constants, group.sample));
  }

  __attribute__((noinline)) void run_task(const PassInfo<Math>& pass, const Group& group,
                                          int64_t task) const {
    TaskRunner<Math>(params_, partition_, pass, group.sample, make_table(group, group.constants, 0),
                     make_table(group, group.partials + task * partials_per_task_, 0))
        .run(partition_.get_region(group.index_in_sample, task));
  }

  __attribute__((noinline)) void finalize(const Group& group) const {
    double* totals = group.partials;
    if (reduces_) {
      sum_rows(totals, partition_.tasks_per_group, partials_per_task_);
    } else {
      for (int64_t i = 0; i < partials_per_task_; ++i) totals[i] = 0;
    }
    op_.finalize(params_, count_channels(group), make_table(group, group.constants, group.sample),
                 make_table(group, totals, group.sample));
    if (params_.sums_alpha_across_channels()) {
      static_assert(kAlphaSum == 0);
      sum_rows(totals, count_channels(group), 1);
      alpha_sums_.data()[group.index] = totals[0];
    }
  }

  int64_t count_channels(const Group& group) const {
    return min(partition_.group_channels,
               partition_.channels - group.index_in_sample * partition_.group_channels);
  }

  template <class T>
  ChannelTable<T> make_table(const Group& group, T* data, int64_t sample) const {
    return {data, sample * partition_.channels + group.index_in_sample * partition_.group_channels,
            partition_.group_channels};
  }

  const KernelParams& params_;
  const OpInfo<Math> op_;
  const ParallelFor parallel_for_;
  const Partition partition_;
  const int64_t group_count_;  // Over all samples.
  const bool reduces_, finalizes_, applies_;
  const int64_t constants_per_group_, partials_per_task_, partials_per_group_;
  const int64_t channel_cost_, pass_cost_;
  const Scratch<double, 64> alpha_sums_;  // Per group.
};

}  // namespace talu::cpu::TALU_ISA
