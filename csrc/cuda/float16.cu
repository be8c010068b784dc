#include "cuda/kernel.cuh"

namespace talu::cuda {
template KernelVariants get_kernel_variants<Float16>(OpKind);
}  // namespace talu::cuda
