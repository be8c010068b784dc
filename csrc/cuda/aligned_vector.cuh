// Consecutive elements that one vectorized load or store moves.
#pragma once

#include "cuda/math.cuh"

namespace talu::cuda {

template <class T, int vec_size>
struct alignas(sizeof(T) * vec_size) AlignedVector {
  using Scalar = OpMathType<T>;
  // 16-bit values are converted two at a time.
  static constexpr bool kPaired = sizeof(T) == 2 && vec_size > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? vec_size / 2 : vec_size];

  TALU_KERNEL_INLINE void unpack(Scalar* values) const {
    TALU_UNROLL
    for (int i = 0; i < vec_size; i += 1 + kPaired) {
      if constexpr (kPaired) {
        unpack_pair(T{}, words[i / 2], values[i], values[i + 1]);
      } else if constexpr (sizeof(T) == 2) {
        values[i] = Math<T>::to_float(words[i]);
      } else {
        values[i] = words[i];
      }
    }
  }

  TALU_KERNEL_INLINE void pack(const Scalar* values) {
    TALU_UNROLL
    for (int i = 0; i < vec_size; i += 1 + kPaired) {
      if constexpr (kPaired) {
        words[i / 2] = pack_pair(T{}, values[i], values[i + 1]);
      } else if constexpr (sizeof(T) == 2) {
        Math<T>::from_float(values[i], words[i]);
      } else {
        words[i] = values[i];
      }
    }
  }
};

}  // namespace talu::cuda
