// The CUDA intrinsics. The tests replace this header to run the kernels on the host.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/backend.h"

#define TALU_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define TALU_NO_UNROLL _Pragma("unroll 1")

namespace talu::cuda {

TALU_KERNEL_INLINE unsigned thread_index() { return threadIdx.x; }
TALU_KERNEL_INLINE unsigned thread_count() { return blockDim.x; }
TALU_KERNEL_INLINE unsigned block_index() { return blockIdx.x; }
TALU_KERNEL_INLINE unsigned block_count() { return gridDim.x; }

TALU_KERNEL_INLINE char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Each barrier also orders the global writes before it.
TALU_KERNEL_INLINE void sync_block() { __syncthreads(); }
TALU_KERNEL_INLINE void sync_grid() { cooperative_groups::this_grid().sync(); }

// With programmatic dependent launch, a kernel must wait here before it accesses global memory.
// No kernel triggers its dependents early: one that reads before its own wait would see old data.
TALU_KERNEL_INLINE void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class T>
TALU_KERNEL_INLINE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// Bypasses L1, which is not coherent with the writes of other blocks.
template <class T>
TALU_KERNEL_INLINE T load_from_l2(const T* source) {
  return __ldcg(source);
}

template <int bytes>
using Word = std::conditional_t<
    bytes == 16, uint4,
    std::conditional_t<bytes == 8, uint2, std::conditional_t<bytes == 4, uint32_t, uint16_t>>>;

// One vectorized load. With `last_use` the cache line is marked evict-first.
template <class Vector>
TALU_KERNEL_INLINE Vector load_vector(const Vector* source, bool last_use) {
  const auto* address = reinterpret_cast<const Word<sizeof(Vector)>*>(source);
  const Word<sizeof(Vector)> word = last_use ? __ldcs(address) : *address;
  Vector vector;
  memcpy(&vector, &word, sizeof vector);
  return vector;
}

template <class Vector>
TALU_KERNEL_INLINE void store_vector(Vector* target, const Vector& vector) {
  Word<sizeof(Vector)> word;
  memcpy(&word, &vector, sizeof vector);
  *reinterpret_cast<Word<sizeof(Vector)>*>(target) = word;
}

// Within 2 and 1 ulp, with denormals flushed to 0; tanh to 11 bits.
TALU_KERNEL_INLINE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TALU_KERNEL_INLINE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TALU_KERNEL_INLINE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

TALU_KERNEL_INLINE uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }
TALU_KERNEL_INLINE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }

TALU_KERNEL_INLINE double reciprocal_sqrt(double x) { return ::rsqrt(x); }

// Two 16-bit values in one word, the first in its low half.
TALU_KERNEL_INLINE void unpack_pair(Float16, uint32_t word, float& low, float& high) {
  __half2 pair;
  memcpy(&pair, &word, sizeof word);
  low = __low2float(pair);
  high = __high2float(pair);
}

TALU_KERNEL_INLINE void unpack_pair(BFloat16, uint32_t word, float& low, float& high) {
  low = __uint_as_float(word << 16);
  high = __uint_as_float(word & 0xffff0000);
}

template <class Half>
TALU_KERNEL_INLINE uint32_t pack_pair(Half, float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<Half, Float16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

}  // namespace talu::cuda
