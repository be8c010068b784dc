// Selects the widest loads that the operands' shape and alignment allow. Host code only.
#include <algorithm>
#include <stdexcept>

#include "cuda/tiling.h"

// A bit for each Dtype whose kernels are linked.
#ifndef TALU_DTYPE_MASK
#define TALU_DTYPE_MASK 0b1111
#endif

namespace talu::cuda {
namespace {

// Wider tiles would leave too many of a block's threads idle. Long planes are peeled instead.
constexpr int kMaxThreadsPerUnalignedPlane = 128;
// Keeps the index of a peeled element within 32 bits.
constexpr int64_t kMaxPeeledRows = 1 << 27;

bool are_operands_aligned(const KernelParams& params, const KernelInfo& kernel) {
  const bool paired = kernel.traversal == Traversal::kPaired;
  for (int operand = 0; operand < kNumOperands; ++operand) {
    const bool is_paired = paired && contains(kWindowOperands, operand);
    if (is_paired && is_right_in_window(operand)) continue;
    const int bytes = kernel.vec_size * kernel.element_bytes << is_paired;
    if (reinterpret_cast<uintptr_t>(params.operands[operand]) % bytes != 0) return false;
  }
  if (paired && (params.gaps[0].run != 1 || params.gaps[0].size != 1)) return false;
  return std::all_of(params.gaps + paired, params.gaps + kMaxGaps, [&](Gap gap) {
    return gap.size == 0 ||
           (gap.run % kernel.vec_size == 0 && gap.size % (kernel.vec_size << paired) == 0);
  });
}

bool suits_interleaved(const KernelParams& params, const KernelInfo& kernel,
                       const DeviceProperties& device) {
  const auto [outer, channels, inner] = params.geometry;
  if (channels == 1 || inner % kernel.vec_size == 0) return false;
  const Tiling tiling(params, kernel);
  // Replicas need a second launch, which outweighs vectorization below one vector per thread.
  const int64_t vectors = tiling.rows * tiling.row_stride;
  const int device_threads = device.multiprocessors * device.threads_per_block;
  if (tiling.replicas > 1 && params.sample_count * vectors < device_threads) return false;
  return vectors * kernel.vec_size == params.geometry.size() &&
         tiling.unit_threads <= std::min(kMaxThreadsPerUnalignedPlane, device.threads_per_block);
}

bool suits_planar(const KernelParams& params, const KernelInfo& kernel) {
  const auto [outer, channels, inner] = params.geometry;
  if (inner % kernel.vec_size == 0) return true;
  if (params.gaps[0].size != 0) return false;
  if (channels == 1) return params.sample_count == 1;
  const Tiling tiling(params, kernel);
  return channels * inner % kernel.vec_size == 0 && tiling.peeled <= tiling.run_vectors &&
         outer <= kMaxPeeledRows;
}

// In elements: the extent of a strided operand.
int64_t count_strided_elements(const KernelParams& params) {
  const int64_t size = params.geometry.size();
  int64_t extent = size;
  for (const Gap gap : params.gaps) extent += gap.size ? size / gap.run * gap.size : 0;
  return extent;
}

bool suits(const KernelParams& params, const KernelInfo& kernel, const DeviceProperties& device) {
  if (kernel.has_32_bit_offsets && count_strided_elements(params) / kernel.vec_size > UINT32_MAX)
    return false;
  return are_operands_aligned(params, kernel) &&
         (kernel.traversal == Traversal::kInterleaved ? suits_interleaved(params, kernel, device)
                                                      : suits_planar(params, kernel));
}

KernelVariants get_kernel_variants(OpKind op, Dtype dtype) {
  return visit_dtype(dtype, [&]<class T>(T) -> KernelVariants {
    if constexpr (contains(TALU_DTYPE_MASK, int(kDtypeFor<T>))) {
      const std::optional<KernelVariants> variants = find_kernel_variants<T, 0>(op);
      return variants ? *variants : *find_kernel_variants<T, 1>(op);
    } else {
      throw std::logic_error("talu_cuda: this CUDA library was built for another dtype");
    }
  });
}

}  // namespace

KernelInfo find_kernel(const KernelParams& params, const DeviceProperties& device) {
  const KernelVariants variants = get_kernel_variants(params.op, params.dtype);
  return *std::find_if(variants.begin(), variants.end() - 1,
                       [&](const KernelInfo& kernel) { return suits(params, kernel, device); });
}

}  // namespace talu::cuda
