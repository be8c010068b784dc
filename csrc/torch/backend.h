// What the operators call to run a device's kernels. It is a table of functions, not a template
// argument, so that the operators are compiled once and a CUDA library needs none of their headers.
#pragma once

#include "core/group_norm.h"

namespace talu::binding {

struct Backend {
  // Whether a pooling op's backward finds each window's maximum in both passes, or stores a
  // gradient.
  bool recomputes_argmax;
  void (*run)(const KernelParams& params, int device_index);
  // GroupNorm: see run_group_stages.
  void (*run_groups)(const KernelParams& params, const GroupParams& groups, int device_index);
};

}  // namespace talu::binding
