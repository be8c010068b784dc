// The entry points. Included once per instruction set.
#pragma once

#include "core/group_norm.h"
#include "cpu/scheduler.h"

namespace talu::cpu::TALU_ISA {

template <class T>
void run_typed(const KernelParams& params, ParallelFor parallel_for) {
  Scheduler<Math<T>>(params, parallel_for).run();
}

void run(const KernelParams& params, ParallelFor parallel_for) {
  if (params.count_channels() == 0) return;
  // The pre-activation's gradient is stored in grad_input between the passes.
  if (params.op == OpKind::kNormTaluBackward) {
    KernelParams storing = params;
    storing.op = OpKind::kNormTaluBackwardStoreGrad;
    storing.operands[kGradPre] = params.operands[kGradInput];
    return run(storing, parallel_for);
  }
  visit_dtype(params.dtype, [&](auto type) { run_typed<decltype(type)>(params, parallel_for); });
}

void merge_groups(const GroupParams& params) {
  struct OneLane {
    int index = 0, count = 1;
    double sum(double value) const { return value; }
  };
  for (int64_t task = 0; task < params.count_tasks(); ++task) {
    run_group_task<Math<float>>(params, task, OneLane{});
  }
}

}  // namespace talu::cpu::TALU_ISA
