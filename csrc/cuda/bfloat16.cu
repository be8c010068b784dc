#include "cuda/kernel.cuh"

namespace talu::cuda {
template KernelVariants get_kernel_variants<BFloat16>(OpKind);
}  // namespace talu::cuda
