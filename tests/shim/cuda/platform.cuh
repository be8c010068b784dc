// Replaces csrc/cuda/platform.cuh, so that the host compiler can build the CUDA kernels.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <source_location>

#include "cuda/backend.h"

#define TALU_KERNEL(threads, blocks)
#define TALU_NO_UNROLL

namespace talu::cuda {

unsigned thread_index();
unsigned thread_count();
unsigned block_index();
unsigned block_count();
char* shared_memory();
void sync_block(std::source_location call_site = std::source_location::current());
void sync_grid(std::source_location call_site = std::source_location::current());
double exchange_in_warp(double value, int distance);

// Launches run one after the other here.
inline void grid_dependency_wait() {}

template <class T>
T shuffle_xor(T value, int distance) {
  return T(exchange_in_warp(value, distance));
}

template <class T>
T load_from_l2(const T* source) {
  return *source;
}

// A GPU faults on a misaligned vector.
void check_alignment(const void* address, size_t bytes);

template <class Vector>
Vector load_vector(const Vector* source, bool) {
  check_alignment(source, sizeof(Vector));
  return *source;
}

template <class Vector>
void store_vector(Vector* target, const Vector& vector) {
  check_alignment(target, sizeof(Vector));
  *target = vector;
}

inline float approximate_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }
inline float approximate_tanh(float x) { return std::tanh(x); }
inline uint64_t multiply_high(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline uint32_t multiply_high(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline double reciprocal_sqrt(double x) { return 1 / std::sqrt(x); }

inline void unpack_pair(Float16, uint32_t word, float& low, float& high) {
  low = std::bit_cast<_Float16>(uint16_t(word));
  high = std::bit_cast<_Float16>(uint16_t(word >> 16));
}

inline void unpack_pair(BFloat16, uint32_t word, float& low, float& high) {
  low = std::bit_cast<float>(word << 16);
  high = std::bit_cast<float>(word & 0xffff0000);
}

inline uint32_t pack_pair(Float16, float low, float high) {
  return std::bit_cast<uint16_t>(_Float16(low)) | uint32_t(std::bit_cast<uint16_t>(_Float16(high)))
                                                      << 16;
}

inline uint32_t pack_pair(BFloat16, float low, float high) {
  const auto round = [](float x) {
    const auto bits = std::bit_cast<uint32_t>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

}  // namespace talu::cuda
