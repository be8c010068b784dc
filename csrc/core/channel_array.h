// Reads and writes per-channel values whose dtype is known only at run time.
#pragma once

#include "core/kernel_params.h"

namespace talu {

template <class Math, class Scalar = typename Math::Scalar>
TALU_KERNEL_INLINE Scalar load_channel(const ChannelArray& param, int64_t channel,
                                       double if_absent = 0) {
  if (!param.data) return Scalar(if_absent);
  const int64_t i = channel * param.stride;
  if (param.dtype == Dtype::kFloat32) return static_cast<const float*>(param.data)[i];
  if (param.dtype == Dtype::kFloat64) return Scalar(static_cast<const double*>(param.data)[i]);
  if (param.dtype == Dtype::kFloat16)
    return Math::to_float(static_cast<const Float16*>(param.data)[i]);
  return Math::to_float(static_cast<const BFloat16*>(param.data)[i]);
}

template <class Math>
TALU_KERNEL_INLINE void store_channel(const ChannelArray& param, int64_t channel, double value) {
  if (!param.data) return;
  const int64_t i = channel * param.stride;
  if (param.dtype == Dtype::kFloat32) {
    static_cast<float*>(param.data)[i] = float(value);
  } else if (param.dtype == Dtype::kFloat64) {
    static_cast<double*>(param.data)[i] = value;
  } else if (param.dtype == Dtype::kFloat16) {
    Math::from_float(float(value), static_cast<Float16*>(param.data)[i]);
  } else {
    Math::from_float(float(value), static_cast<BFloat16*>(param.data)[i]);
  }
}

}  // namespace talu
