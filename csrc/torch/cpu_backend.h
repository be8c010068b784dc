// Runs the CPU kernels, for the widest instruction set that was built and may be used.
#pragma once

#include <ATen/core/TensorBase.h>

#include "core/group_norm.h"

namespace talu::binding {

const char* get_instruction_set_name();

struct CpuBackend {
  struct Guard {
    explicit Guard(at::Device) {}
  };

  // The CPU is compute-bound, so a pooling op's backward finds each window's maximum only once.
  static constexpr bool kRecomputesArgmax = false;

  static void run(const KernelParams& params);
  static void merge_groups(const GroupParams& params);
  static void prepare_output(const at::TensorBase& output);
};

}  // namespace talu::binding
