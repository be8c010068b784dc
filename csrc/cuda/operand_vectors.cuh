// One vector of each operand, in registers: its loads, its pass through an op, and its stores.
#pragma once

#include <cstring>

#include "cuda/aligned_vector.cuh"

namespace talu::cuda {

// In vectors: for the dense operands, and for the op's kStridedOperands.
struct Offsets {
  int64_t dense, strided;
};

// With `paired`, the left and right elements of a window row alternate in memory, as in NCHW. Their
// two vectors are then loaded and stored as one: [l0 r0 l1 r1][l2 r2 l3 r3].
template <class T, int vec_size, bool paired>
struct OperandVectors {
  using Scalar = OpMathType<T>;
  using Vector = AlignedVector<T, vec_size>;
  Vector values[kNumOperands];

  template <class Pass>
  TALU_KERNEL_INLINE void load(const KernelParams& params, int operand, Offsets offsets,
                               bool last_use) {
    const Vector* source = get_address<Pass>(params, operand, offsets);
    if (!is_paired(operand)) {
      values[operand] = load_vector(source, last_use);
    } else if (!is_right_in_window(operand)) {
      const Pair pair = load_vector(reinterpret_cast<const Pair*>(source), last_use);
      memcpy(values + operand, &pair, sizeof pair);
    }
  }

  template <class Pass, int channels, int num_constants, class Sums>
  TALU_KERNEL_INLINE void map_and_store(const KernelParams& params, Offsets offsets,
                                        const Scalar (&constants)[channels][num_constants],
                                        Sums& sums) {
    static_assert(channels == 1 || channels == vec_size);
    Scalar unpacked[kNumOperands * vec_size], vector_sums[Pass::kNumSums + 1] = {};
    TALU_UNROLL
    for (int operand = 0; operand < kNumOperands; ++operand) {
      if (contains(Pass::kReads, operand)) values[operand].unpack(unpacked + operand * vec_size);
    }
    TALU_UNROLL
    for (int i = 0; i < vec_size; ++i) {
      Scalar elements[kNumOperands];
      TALU_UNROLL
      for (int operand = 0; operand < kNumOperands; ++operand) {
        if (contains(Pass::kReads, operand)) elements[operand] = unpacked[get_index(operand, i)];
      }
      Pass::map(constants[i % channels], elements,
                vec_size > channels ? vector_sums : sums[i % channels]);
      TALU_UNROLL
      for (int operand = 0; operand < kNumOperands; ++operand) {
        if (contains(Pass::kWrites, operand)) unpacked[get_index(operand, i)] = elements[operand];
      }
    }
    if constexpr (vec_size > channels && Pass::kNumSums > 0) {
      TALU_UNROLL
      for (int k = 0; k < Pass::kNumSums; ++k) sums[0][k] += vector_sums[k];
    }
    static_assert(Pass::kOptionalWrites == 0 || Pass::kOptionalWrites == Pass::kWrites);
    if (Pass::kOptionalWrites != 0 && !params.scatter) return;
    TALU_UNROLL
    for (int operand = kNumOperands - 1; operand >= 0; --operand) {
      if (!contains(Pass::kWrites, operand)) continue;
      values[operand].pack(unpacked + operand * vec_size);
      store<Pass>(params, operand, offsets);
    }
  }

 private:
  using Pair = AlignedVector<T, paired ? 2 * vec_size : vec_size>;

  static TALU_KERNEL_INLINE constexpr bool is_paired(int operand) {
    return paired && contains(kWindowOperands, operand);
  }

  // Of an operand's element i, among the unpacked values.
  static TALU_KERNEL_INLINE constexpr int get_index(int operand, int i) {
    if (!is_paired(operand)) return operand * vec_size + i;
    const int right = is_right_in_window(operand);
    return (operand - right) * vec_size + 2 * i + right;
  }

  template <class Pass>
  static TALU_KERNEL_INLINE Vector* get_address(const KernelParams& params, int operand,
                                                Offsets offsets) {
    return static_cast<Vector*>(params.operands[operand]) +
           (contains(Pass::kStridedOperands, operand) ? offsets.strided : offsets.dense);
  }

  // A pair is stored with its left operand, so its right one must be packed already.
  template <class Pass>
  TALU_KERNEL_INLINE void store(const KernelParams& params, int operand, Offsets offsets) const {
    Vector* target = get_address<Pass>(params, operand, offsets);
    if (!is_paired(operand)) {
      store_vector(target, values[operand]);
    } else if (!is_right_in_window(operand)) {
      Pair pair;
      memcpy(&pair, values + operand, sizeof pair);
      store_vector(reinterpret_cast<Pair*>(target), pair);
    }
  }
};

}  // namespace talu::cuda
