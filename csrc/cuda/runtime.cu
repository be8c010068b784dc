// Every call into the CUDA runtime. The host shim replaces this file and platform.cuh.
#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace talu::cuda {
namespace {

constexpr int kDefaultSmemBytes = 48 << 10;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("talu_cuda: CUDA error: ") + cudaGetErrorString(status));
}

__global__ void probe() {}

DeviceProperties query_device(int device_index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, device_index));
    return value;
  };
  // Code that the driver compiled from older PTX lacks the newer instructions, whatever the device.
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe));
  return {attribute(cudaDevAttrMultiProcessorCount),
          kMaxThreadsPerBlock,
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrCooperativeLaunch) != 0,
          code.ptxVersion >= 90};
}

cudaLaunchAttribute make_dependent_launch_attribute() {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

}  // namespace

const DeviceProperties& get_device_properties(int device_index) {
  static std::mutex mutex;
  static std::map<int, DeviceProperties> cache;
  const std::lock_guard lock(mutex);
  const auto found = cache.find(device_index);
  return found != cache.end() ? found->second : cache[device_index] = query_device(device_index);
}

bool launch_kernel(const KernelInfo& kernel, const KernelParams& params, const LaunchParams& launch,
                   int threads, const DeviceProperties& device, CUstream_st* stream) {
  if (launch.smem_bytes > kDefaultSmemBytes) {
    // Always the device's limit, so that one host thread cannot lower it under another's launch.
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.smem_per_block));
  }
  const bool is_cooperative = launch.strategy == ReductionStrategy::kGrid;
  cudaLaunchAttribute attribute = make_dependent_launch_attribute();
  if (is_cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  const cudaLaunchConfig_t config{dim3(launch.count_blocks()),
                                  dim3(threads),
                                  size_t(launch.smem_bytes),
                                  stream,
                                  &attribute,
                                  is_cooperative || device.supports_pdl};
  const void* arguments[] = {&params, &launch};
  const cudaError_t status =
      cudaLaunchKernelExC(&config, kernel.function, const_cast<void**>(arguments));
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check(status);
  return true;
}

void launch_kernel(void (*kernel)(GroupParams), const GroupParams& params, unsigned blocks,
                   int threads, CUstream_st* stream) {
  int device_index;
  check(cudaGetDevice(&device_index));
  cudaLaunchAttribute attribute = make_dependent_launch_attribute();
  const unsigned count = get_device_properties(device_index).supports_pdl;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, stream, &attribute, count};
  check(cudaLaunchKernelEx(&config, kernel, params));
}

}  // namespace talu::cuda
