// Queries on a tensor's sizes and strides.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>

#include "core/kernel_params.h"

namespace talu::binding {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline bool is_defined(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

// For tensors of equal sizes. The stride of a dimension of size 1 is irrelevant.
inline bool have_same_strides(const Tensor& a, const Tensor& b) {
  const auto sizes = a.sizes(), a_strides = a.strides(), b_strides = b.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && a_strides[d] != b_strides[d]) return false;
  }
  return true;
}

// (stride, size) of each dimension of size > 1, innermost first.
inline auto sort_dimensions(const Tensor& tensor) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dimensions;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dimensions.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::sort(dimensions.begin(), dimensions.end());
  return dimensions;
}

// Stricter than at::has_internal_overlap, which misses the windows of `unfold`.
inline bool may_overlap(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  int64_t span = 0;
  for (const auto& [stride, size] : sort_dimensions(tensor)) {
    if (stride <= span) return true;
    span += stride * (size - 1);
  }
  return false;
}

// The one gap that addresses both tensors, as it does the halves of a packed projection.
inline std::optional<Gap> find_common_gap(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes() || !have_same_strides(a, b)) return std::nullopt;
  Gap gap;
  if (a.is_non_overlapping_and_dense()) return gap;
  int64_t dense_stride = 1;
  for (const auto& [stride, size] : sort_dimensions(a)) {
    if (stride < dense_stride || (stride > dense_stride && gap.size)) return std::nullopt;
    if (stride > dense_stride) gap = {dense_stride, stride - dense_stride};
    dense_stride = stride * size;
  }
  return gap;
}

// Without `channel_dim` the whole of `dense` is one channel.
inline Geometry get_geometry(const Tensor& dense, std::optional<int64_t> channel_dim) {
  const int64_t count = dense.numel();
  const int64_t channels = channel_dim ? dense.size(*channel_dim) : 1;
  if (channels == 1) return {1, 1, count};
  if (count == 0) return {0, channels, 1};
  const int64_t inner = dense.stride(*channel_dim);
  return {count / (channels * inner), channels, inner};
}

// NCHW or NHWC (channels-last), whichever max_pool2d would choose.
inline Tensor to_pooling_layout(const Tensor& input) {
  return input.contiguous(input.suggest_memory_format());
}

// Dense, with each sample in one piece.
inline Tensor to_sample_major_layout(const Tensor& input) {
  const Tensor dense = input.is_non_overlapping_and_dense() ? input : input.clone();
  const bool is_sample_major =
      dense.size(0) < 2 || dense.size(0) * dense.stride(0) == dense.numel();
  return is_sample_major ? dense : dense.contiguous();
}

}  // namespace talu::binding
