// One vector of each operand, in registers: its loads, its pass through an op, and its stores.
#pragma once

#include "cuda/aligned_vector.cuh"

namespace talu::cuda {

// In loads: for the dense operands, and for the op's kStridedOperands.
template <class Offset>
struct OperandOffsets {
  Offset dense, strided;
};

// With `paired`, the left and right elements of a window row alternate in memory, as in NCHW. The
// left operand then holds the two vectors as one: [l0 r0 l1 r1 l2 r2 l3 r3].
template <class T, int vec_size, bool paired = false, class Offset = int64_t>
class OperandVectors {
 public:
  using Scalar = OpMathType<T>;
  using Offsets = OperandOffsets<Offset>;

  template <class Pass>
  TALU_KERNEL_INLINE void load(const KernelParams& params, int operand, Offsets offsets,
                               bool last_use) {
    visit_vector(operand, [&]<class Vector>(Vector& vector) {
      vector = load_vector(get_address<Pass, Vector>(params, operand, offsets), last_use);
    });
  }

  // `slot` has a vector for each thread. A pair also takes the next slot, its right operand's.
  TALU_KERNEL_INLINE void load_cached(const void* slot, int operand) {
    visit_vector(operand, [&]<class Vector>(Vector& vector) {
      vector = load_vector(static_cast<const Vector*>(slot) + thread_index(), false);
    });
  }

  TALU_KERNEL_INLINE void store_cached(void* slot, int operand) {
    visit_vector(operand, [&]<class Vector>(Vector& vector) {
      store_vector(static_cast<Vector*>(slot) + thread_index(), vector);
    });
  }

  template <class Pass, int channels, int num_constants, class Sums>
  TALU_KERNEL_INLINE void map_and_store(const KernelParams& params, Offsets offsets,
                                        const Scalar (&constants)[channels][num_constants],
                                        Sums& sums) {
    Scalar unpacked[kNumOperands * vec_size];
    TALU_UNROLL
    for (int operand = 0; operand < kNumOperands; ++operand) {
      if (!contains(Pass::kReads, operand)) continue;
      visit_vector(operand, [&](auto& vector) { vector.unpack(unpacked + operand * vec_size); });
    }
    if constexpr (Pass::kOptionalWrites == 0) {
      map<Pass, Pass::kWrites>(constants, unpacked, sums);
    } else {
      // The compiler shares what the two calls have in common. Of a single call it would compute
      // the optional outputs before the branch.
      static_assert(Pass::kOptionalWrites == Pass::kWrites);
      map<Pass, 0>(constants, unpacked, sums);
      if (!params.scatter) return;
      Sums unused = {};
      map<Pass, Pass::kWrites>(constants, unpacked, unused);
    }
    TALU_UNROLL
    for (int operand = 0; operand < kNumOperands; ++operand) {
      if (!contains(Pass::kWrites, operand)) continue;
      visit_vector(operand, [&]<class Vector>(Vector& vector) {
        vector.pack(unpacked + operand * vec_size);
        store_vector(get_address<Pass, Vector>(params, operand, offsets), vector);
      });
    }
  }

 private:
  static TALU_KERNEL_INLINE constexpr bool is_paired(int operand) {
    return paired && contains(kWindowOperands, operand);
  }

  // Calls visit(vector) on the operand's registers, unless they are part of its left neighbor's.
  template <class Visit>
  TALU_KERNEL_INLINE void visit_vector(int operand, Visit visit) {
    if constexpr (paired) {
      if (is_right_in_window(operand)) return;
      if (is_paired(operand)) return visit(pairs_[operand]);
    }
    visit(vectors_[operand]);
  }

  // Of an operand's element i, among the unpacked values.
  static TALU_KERNEL_INLINE constexpr int get_index(int operand, int i) {
    if (!is_paired(operand)) return operand * vec_size + i;
    const int right = is_right_in_window(operand);
    return (operand - right) * vec_size + 2 * i + right;
  }

  template <class Pass, class Vector>
  static TALU_KERNEL_INLINE Vector* get_address(const KernelParams& params, int operand,
                                                Offsets offsets) {
    return static_cast<Vector*>(params.operands[operand]) +
           (contains(Pass::kStridedOperands, operand) ? offsets.strided : offsets.dense);
  }

  template <class Pass, unsigned writes, int channels, int num_constants, class Sums>
  static TALU_KERNEL_INLINE void map(const Scalar (&constants)[channels][num_constants],
                                     Scalar* unpacked, Sums& sums) {
    static_assert(channels == 1 || channels == vec_size);
    Scalar vector_sums[Pass::kNumSums + 1] = {};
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
        if (contains(writes, operand)) unpacked[get_index(operand, i)] = elements[operand];
      }
    }
    if constexpr (vec_size > channels && Pass::kNumSums > 0) {
      TALU_UNROLL
      for (int k = 0; k < Pass::kNumSums; ++k) sums[0][k] += vector_sums[k];
    }
  }

  AlignedVector<T, vec_size> vectors_[kNumOperands];
  AlignedVector<T, paired ? 2 * vec_size : 1> pairs_[paired ? kNumOperands : 1];
};

}  // namespace talu::cuda
