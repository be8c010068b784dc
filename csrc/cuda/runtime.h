#pragma once

#include "cuda/launch.h"

namespace talu::cuda {

// Returns false, with nothing launched, if the blocks that must synchronize cannot be resident
// together, as can happen when other processes hold part of the device.
bool launch_kernel(const KernelInfo& kernel, const KernelParams& params, const LaunchParams& launch,
                   int threads, const DeviceProperties& device, CUstream_st* stream);

// For a kernel with no shared memory and no synchronization across blocks, on the current device.
void launch_kernel(void (*kernel)(GroupParams), const GroupParams& params, unsigned blocks,
                   int threads, CUstream_st* stream);

}  // namespace talu::cuda
