#include "cuda/instances.cuh"

TALU_INSTANTIATE_KERNELS(float)
