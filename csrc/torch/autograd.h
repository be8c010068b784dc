// What the autograd kernels share. They are in C++, since a Python node costs more than a small
// kernel.
//
// The nodes only record. Their `forward` receives the output inside a struct, so that autograd does
// not treat it as an input, and their `backward` returns an undefined gradient for that struct.
#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/layout.h"

namespace talu::binding {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline const Tensor& to_tensor(const Tensor& tensor) { return tensor; }
inline const Tensor& to_tensor(const OptionalTensor& tensor) {
  static const Tensor undefined;
  return tensor ? *tensor : undefined;
}

inline OptionalTensor to_optional(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

inline bool is_inference_tensor(const Tensor& tensor) {
  return tensor.defined() && tensor.is_inference();
}

template <class... Tensors>
bool requires_grad(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && (to_tensor(tensors).requires_grad() || ...);
}

template <class... Tensors>
bool needs_grad_fn(const Tensors&... tensors) {
  TORCH_CHECK_NOT_IMPLEMENTED(!(has_tangent(to_tensor(tensors)) || ...),
                              "forward-mode AD needs talu_cuda's Python functions");
  if (!requires_grad(tensors...)) return false;
  // Saving would reject these too, but only after the kernel had modified its operands.
  TORCH_CHECK(!(is_inference_tensor(to_tensor(tensors)) || ...),
              "Inference tensors cannot be saved for backward: clone them outside inference mode");
  return true;
}

template <class Function>
auto call_below_autograd(Function function) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return function();
}

// Makes `substitute`, a new tensor, share the history of `source` without a node between them. A
// node that saves it can differentiate its backward, whatever happens to `source` in the meantime.
inline Tensor share_history(Tensor substitute, const Tensor& source) {
  if (source.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(substitute,
                                             torch::autograd::impl::gradient_edge(source));
  }
  return substitute;
}

// The kernels' results can be neither differentiated again nor batched by vmap.
inline bool needs_composite_backward(const Tensor& grad) {
  constexpr c10::DispatchKeySet kBatched(
      {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched});
  return at::GradMode::is_enabled() || grad.key_set().has_any(kBatched) || has_tangent(grad);
}

// Calls a function of talu_cuda/_ops/double_backward.py, which differentiates the reference
// formula.
template <class... Arguments>
variable_list run_composite_backward(const char* name, const Arguments&... arguments) {
  const py::gil_scoped_acquire gil;
  const py::object function = py::module_::import("talu_cuda._ops.double_backward").attr(name);
  variable_list grads;
  for (py::handle grad : function(arguments...)) {
    grads.push_back(grad.is_none() ? Tensor() : grad.cast<Tensor>());
  }
  grads.emplace_back();
  return grads;
}

// The strides of a traced tensor are not final, and may be symbolic.
inline bool is_traced(const Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) ||
         tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// A kernel copies an operand whose layout it cannot address. When backward reads that operand too,
// these two functions make the copy once, and the node saves it.
inline Tensor make_dense(const Tensor& input) {
  return is_traced(input) || input.is_non_overlapping_and_dense() ? input : input.clone();
}

inline OptionalTensor match_strides(const Tensor& input, const OptionalTensor& other) {
  if (!is_defined(other) || is_traced(input) || is_traced(*other)) return other;
  const bool is_valid = other->sizes() == input.sizes() && other->dtype() == input.dtype() &&
                        other->device() == input.device();
  return is_valid && !have_same_strides(*other, input) ? at::empty_like(input).copy_(*other)
                                                       : other;
}

}  // namespace talu::binding
