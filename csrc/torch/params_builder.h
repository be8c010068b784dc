// Builds KernelParams from tensors. Its checks ensure memory safety; the messages that users see
// come from talu_cuda/_ops.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "torch/backend_table.h"
#include "torch/layout.h"

namespace talu::binding {

inline Dtype get_dtype(const Tensor& tensor, const char* name) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return Dtype::kFloat64;
    case at::kFloat:
      return Dtype::kFloat32;
    case at::kHalf:
      return Dtype::kFloat16;
    case at::kBFloat16:
      return Dtype::kBFloat16;
    default:
      C10_THROW_ERROR(TypeError, c10::str(name, " must be float64, float32, float16 or bfloat16"));
  }
}

inline at::ScalarType get_opmath_type(const Tensor& input) {
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

inline void* get_data(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

// On the CPU these two bypass the dispatcher, which takes about as long as the allocation.
inline Tensor allocate_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                               at::TensorOptions options) {
  if (!options.device().is_cpu()) return at::empty_strided(sizes, strides, options);
  return at::detail::empty_strided_cpu(sizes, strides, options.dtype().toScalarType());
}

inline Tensor allocate_contiguous(at::IntArrayRef sizes, at::TensorOptions options) {
  if (!options.device().is_cpu()) return at::empty(sizes, options);
  return at::detail::empty_cpu(sizes, options.dtype().toScalarType());
}

inline void check_writable(const Tensor& tensor, const char* name) {
  TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled(), name,
              " is an inference tensor, and cannot be modified outside inference mode");
  TORCH_CHECK(!may_overlap(tensor), name, " has elements that overlap in memory");
}

// Owns the copies that it makes.
class KernelParamsBuilder {
 public:
  KernelParamsBuilder(const Tensor& input, std::optional<int64_t> channel_dim) {
    params.dtype = get_dtype(input, "input");
    params.may_overlap_collectives = has_process_group();
    backend_ = &get_backend(input.device(), params.dtype);
    input_ = input.is_non_overlapping_and_dense() ? input : allocate_like(input).copy_(input);
    params.operands[kInput] = get_data(input_);
    params.geometry = get_geometry(input_, channel_dim);
  }

  static Tensor allocate_like(const Tensor& tensor) {
    Tensor result = tensor.is_non_overlapping_and_dense()
                        ? allocate_strided(tensor.sizes(), tensor.strides(), tensor.options())
                        : at::empty_like(tensor);
    advise_huge_pages(result);
    return result;
  }

  // The input, or its dense copy.
  const Tensor& input() const { return input_; }

  const Backend& backend() const { return *backend_; }

  void set_input(Operand operand, const Tensor& tensor, const char* name) {
    check_operand(tensor, input_.sizes(), name);
    params.operands[operand] = get_data(
        have_same_strides(tensor, input_) ? tensor : retain(allocate_like(input_).copy_(tensor)));
  }

  void set_output(Operand operand, const Tensor& tensor, const char* name) {
    check_operand(tensor, input_.sizes(), name);
    TORCH_CHECK(tensor.numel() == 0 || have_same_strides(tensor, input_), name,
                " must have the input's strides");
    params.operands[operand] = tensor.mutable_data_ptr();
  }

  Tensor allocate_output(Operand operand) {
    Tensor result = allocate_like(input_);
    params.operands[operand] = result.mutable_data_ptr();
    return result;
  }

  ChannelArray get_channel_array(const OptionalTensor& tensor, const char* name) {
    if (!is_defined(tensor)) return {};
    TORCH_CHECK_VALUE(tensor->numel() == params.geometry.channels, name, " must have ",
                      params.geometry.channels, " elements, one per channel");
    return to_channel_array(*tensor, name);
  }

  void set_alpha(const OptionalTensor& alpha, double alpha_value) {
    params.alpha_value = alpha_value;
    const bool shared = is_defined(alpha) && alpha->numel() == 1;
    params.alpha = shared ? to_channel_array(*alpha, "alpha") : get_channel_array(alpha, "alpha");
  }

  OptionalTensor allocate_grad(const OptionalTensor& parameter, ChannelArray& array) {
    if (!is_defined(parameter)) return std::nullopt;
    return allocate_grad(parameter->sizes(), parameter->scalar_type(), array);
  }

  Tensor allocate_grad(at::IntArrayRef sizes, at::ScalarType dtype, ChannelArray& array) {
    Tensor result = allocate_contiguous(sizes, input_.options().dtype(dtype));
    if (params.geometry.channels == 0) result.zero_();
    array = to_channel_array(result, "a parameter");
    return result;
  }

  // A table is a contiguous [row_count, channels] tensor.
  Tensor allocate_table(int64_t row_count, at::ScalarType dtype) const {
    return allocate_contiguous({row_count, params.count_channels()}, input_.options().dtype(dtype));
  }

  void* get_table_data(const Tensor& table, int64_t row_count, at::ScalarType dtype,
                       const char* name) {
    check_device(table, name);
    TORCH_CHECK_VALUE(table.sizes() == at::IntArrayRef({row_count, params.count_channels()}) &&
                          table.scalar_type() == dtype,
                      name, " must be a ", dtype, " tensor of ", row_count, " values per channel");
    return get_data(make_contiguous(table));
  }

  const Tensor& make_contiguous(const Tensor& tensor,
                                at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    return tensor.is_contiguous(format) ? tensor : retain(tensor.contiguous(format));
  }

  void check_device(const Tensor& tensor, const char* name) const {
    TORCH_CHECK_VALUE(tensor.device() == input_.device(), name, " must be on the input's device");
  }

  void check_operand(const Tensor& tensor, at::IntArrayRef sizes, const char* name) const {
    check_device(tensor, name);
    TORCH_CHECK_VALUE(tensor.sizes() == sizes && tensor.scalar_type() == input_.scalar_type(), name,
                      " must have shape ", sizes, " and the input's dtype");
  }

  void run(OpKind op, unsigned stages = kAllStages) {
    params.op = op;
    params.stages = stages;
    if (params.geometry.channels > 0) backend().run(params, input().get_device());
  }

  KernelParams params{};

 private:
  const Tensor& retain(Tensor copy) { return copies_.emplace_back(std::move(copy)); }

  ChannelArray to_channel_array(const Tensor& tensor, const char* name) {
    check_device(tensor, name);
    const Dtype dtype = get_dtype(tensor, name);
    // A strided vector is not copied, so that running statistics are updated in place.
    if (tensor.dim() == 1 && tensor.numel() > 1) return {get_data(tensor), tensor.stride(0), dtype};
    return {get_data(make_contiguous(tensor)), tensor.numel() > 1, dtype};
  }

  const Backend* backend_;
  Tensor input_;
  c10::SmallVector<Tensor, 4> copies_;
};

}  // namespace talu::binding
