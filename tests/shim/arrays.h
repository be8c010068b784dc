// Arrays of exactly the size that a kernel may touch, on the GPU under nvcc and else on the host.
#pragma once

#include <bit>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/kernel_params.h"
#else
#include "cuda/platform.cuh"
#endif

namespace talu::check {

#ifdef __CUDACC__
inline void require_success(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
inline void* allocate(size_t bytes) {
  void* memory;
  require_success(cudaMalloc(&memory, bytes));
  return memory;
}
inline void release(void* memory) { cudaFree(memory); }
inline void copy(void* target, const void* source, size_t bytes) {
  require_success(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
}
inline double decode(Float16 x) { return __half2float(__half_raw{x.bits}); }
inline void encode(double x, Float16& y) { y.bits = __half_raw(__double2half(x)).x; }
inline void encode(double x, BFloat16& y) { y.bits = __nv_bfloat16_raw(__double2bfloat16(x)).x; }
#else
inline void* allocate(size_t bytes) { return std::memset(std::malloc(bytes), -1, bytes); }
inline void release(void* memory) { std::free(memory); }
inline void copy(void* target, const void* source, size_t bytes) {
  if (bytes) std::memcpy(target, source, bytes);
}
inline double decode(Float16 x) { return std::bit_cast<_Float16>(x.bits); }
inline void encode(double x, Float16& y) { y.bits = cuda::pack_pair(y, float(x), 0); }
inline void encode(double x, BFloat16& y) { y.bits = cuda::pack_pair(y, float(x), 0); }
#endif
inline double decode(BFloat16 x) { return std::bit_cast<float>(uint32_t(x.bits) << 16); }
inline double decode(double x) { return x; }
inline void encode(double x, float& y) { y = float(x); }
inline void encode(double x, double& y) { y = x; }

using Values = std::vector<double>;

class Bytes {
 public:
  explicit Bytes(size_t count) : data_(allocate(count)) {}
  Bytes(const Bytes&) = delete;
  ~Bytes() { release(data_); }
  void* data() const { return data_; }

 private:
  void* data_;
};

// Starts `offset` elements past an aligned address.
template <class T>
class Array {
 public:
  explicit Array(const Values& values, int offset = 0)
      : bytes_((values.size() + offset) * sizeof(T)), size_(values.size()), offset_(offset) {
    write(values);
  }

  T* data() const { return static_cast<T*>(bytes_.data()) + offset_; }
  ChannelArray as_channel_array() const { return {data(), size_ > 1, kDtypeFor<T>}; }

  void write(const Values& values) const {
    std::vector<T> encoded(size_);
    for (size_t i = 0; i < size_; ++i) encode(values[i], encoded[i]);
    copy(data(), encoded.data(), size_ * sizeof(T));
  }

  Values read() const {
    std::vector<T> encoded(size_);
    copy(encoded.data(), data(), size_ * sizeof(T));
    Values values(size_);
    for (size_t i = 0; i < size_; ++i) values[i] = decode(encoded[i]);
    return values;
  }

 private:
  Bytes bytes_;
  size_t size_;
  int offset_;
};

}  // namespace talu::check
