// The entry points. Included once per instruction set.
#pragma once

#include "core/group_norm.h"
#include "cpu/scheduler.h"

namespace talu::cpu::TALU_ISA {

// The pre-activation's gradient is stored in grad_input between the passes.
inline KernelParams avoid_recomputation(KernelParams params) {
  if (params.op == OpKind::kNormTaluBackward) {
    params.op = OpKind::kNormTaluBackwardStoreGrad;
    params.operands[kGradPre] = params.operands[kGradInput];
  }
  return params;
}

void run(const KernelParams& params, ParallelFor parallel_for) {
  if (params.count_channels() == 0) return;
  const KernelParams storing = avoid_recomputation(params);
  visit_dtype(params.dtype, [&]<class T>(T) { Scheduler<Math<T>>(storing, parallel_for).run(); });
}

__attribute__((noinline)) inline void run_group_tasks(const GroupParams& groups, int64_t begin,
                                                      int64_t end) {
  struct OneLane {
    int index = 0, count = 1;
    double sum(double value) const { return value; }
  };
  for (int64_t task = begin; task < end; ++task)
    run_group_task<Math<float>>(groups, task, OneLane{});
}

// Takes each chunk of whole norm groups through both calls while it is in the cache. Returns false
// if there are too few chunks to occupy the threads.
template <class Math>
bool run_by_chunks(const KernelParams& params, const GroupParams& groups,
                   ParallelFor parallel_for) {
  const KernelParams first = make_first_call(params, groups),
                     second = make_second_call(params, groups);
  const Scheduler<Math> reduce(first, parallel_for), apply(second, parallel_for);
  const int64_t group_size = groups.channels / groups.group_count;
  const int64_t tile_channels = reduce.get_partition().group_channels;
  const int64_t chunk_channels =
      params.sample_count > 1 ? groups.channels : std::lcm(tile_channels, group_size);
  const int64_t chunk_count = ceil_div(params.count_channels(), chunk_channels);
  if (chunk_count < Scheduler<Math>::kMinIndependentGroups) return false;
  const int64_t step = ceil_div(chunk_channels, tile_channels), tasks = chunk_channels / group_size;
  reduce.run_parallel(chunk_count, reduce.get_cost(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      reduce.run_groups(i * step, (i + 1) * step);
      run_group_tasks(groups, i * tasks, min((i + 1) * tasks, groups.count_merge_tasks()));
      apply.run_groups(i * step, (i + 1) * step);
    }
  });
  reduce.store_shared_grad_alpha();
  run_group_tasks(groups, groups.count_merge_tasks(), groups.count_tasks());
  return true;
}

// Both schedules give the same results.
void run_groups(const KernelParams& params, const GroupParams& groups, ParallelFor parallel_for) {
  const auto try_chunks = [&]<class T>(T) {
    return run_by_chunks<Math<T>>(avoid_recomputation(params), groups, parallel_for);
  };
  if (groups.count_merge_tasks() > 0 && visit_dtype(params.dtype, try_chunks)) return;
  run_group_stages(
      params, groups, [&](const KernelParams& call) { run(call, parallel_for); },
      [&] { run_group_tasks(groups, 0, groups.count_tasks()); });
}

}  // namespace talu::cpu::TALU_ISA
