// The Backend of each device type and dtype. The loader adds a CUDA dtype once it is built.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <atomic>

#include "torch/cpu_backend.h"

namespace talu::binding {

// [is_cuda][dtype]
inline std::atomic<const Backend*> backends[2][4] = {
    {&kCpuBackend, &kCpuBackend, &kCpuBackend, &kCpuBackend}};

inline const Backend& get_backend(at::Device device, Dtype dtype) {
  const std::atomic<const Backend*>& entry = backends[device.is_cuda()][int(dtype)];
  if (!entry.load()) [[unlikely]] {
    // Python loads the input's dtype before a call, but promotion or backward may need another.
    const py::gil_scoped_acquire gil;
    py::module_::import("talu_cuda._build.loader").attr("require_cuda_kernels")(int(dtype));
  }
  return *entry.load();
}

// torch.distributed's dict of process groups, for which C++ has no query. Its size is one word, so
// it can be read without the GIL.
inline PyObject* process_groups;
inline bool has_process_group() { return PyDict_GET_SIZE(process_groups) > 0; }

// Takes the address of a Backend, and returns that of the previous one.
inline uintptr_t set_backend(bool is_cuda, unsigned dtype, uintptr_t address) {
  TORCH_CHECK_INDEX(dtype < std::size(backends[0]), "dtype must be a Dtype, but is ", dtype);
  const auto* backend = reinterpret_cast<const Backend*>(address);
  return reinterpret_cast<uintptr_t>(backends[is_cuda][dtype].exchange(backend));
}

}  // namespace talu::binding
