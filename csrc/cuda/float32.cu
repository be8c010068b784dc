#include "cuda/kernel.cuh"

namespace talu::cuda {
template KernelVariants get_kernel_variants<float>(OpKind);
}  // namespace talu::cuda
