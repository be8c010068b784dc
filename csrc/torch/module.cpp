// The pybind11 module, which costs less per call than torch.ops. Every op family is compiled in
// this one translation unit, since parsing torch's headers takes most of the build time.
#include "torch/ops/normalization_binding.h"
#include "torch/ops/pointwise_binding.h"

namespace talu::binding {

// The only mutable global state is atomic, so free-threaded Python may keep the GIL disabled.
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module, pybind11::mod_gil_not_used()) {
  py::dict groups = py::module_::import("talu_cuda._torch_compat").attr("process_groups");
  process_groups = groups.release().ptr();
  bind_pointwise_ops(module);
  bind_normalization_ops(module);
  module.def("instruction_set", get_instruction_set_name);
  module.def("set_backend", set_backend);
}

}  // namespace talu::binding
