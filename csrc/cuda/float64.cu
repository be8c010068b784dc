#include "cuda/kernel.cuh"

namespace talu::cuda {
template KernelVariants get_kernel_variants<double>(OpKind);
}  // namespace talu::cuda
