// Runs the CPU kernels, for the widest instruction set that was built and may be used.
#pragma once

#include <ATen/core/TensorBase.h>

#include "torch/backend.h"

namespace talu::binding {

const char* get_instruction_set_name();

extern const Backend kCpuBackend;

void advise_huge_pages(const at::TensorBase& output);

}  // namespace talu::binding
