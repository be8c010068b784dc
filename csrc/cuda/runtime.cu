// Every call into the CUDA runtime. The host shim replaces this file and platform.cuh.
#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace talu::cuda {
namespace {

constexpr int kDefaultSmemBytes = 48 << 10, kPortableClusterSize = 8;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("talu_cuda: CUDA error: ") + cudaGetErrorString(status));
}

__global__ void probe() {}

// Strategies that synchronize across blocks are opt-in until measurements show that they are
// faster.
bool is_strategy_enabled(const char* name) {
  const char* plans = std::getenv("TALU_CUDA_PLANS");
  return plans && std::strstr(plans, name);
}

DeviceProperties query_device(int device_index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, device_index));
    return value;
  };
  // Code that the driver compiled from older PTX lacks the newer instructions, whatever the device.
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe));
  const bool has_sm90_code = code.ptxVersion >= 90;
  const bool clusters =
      is_strategy_enabled("cluster") && has_sm90_code && attribute(cudaDevAttrClusterLaunch);
  return {attribute(cudaDevAttrMultiProcessorCount),
          kMaxThreadsPerBlock,
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          clusters ? kPortableClusterSize : 1,
          is_strategy_enabled("grid") && attribute(cudaDevAttrCooperativeLaunch),
          has_sm90_code};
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
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (launch.strategy == ReductionStrategy::kGrid) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (device.supports_pdl) {
    attributes[count++] = make_dependent_launch_attribute();
  }
  if (launch.strategy == ReductionStrategy::kCluster) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {launch.splits, 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(launch.count_blocks()),
                                  dim3(threads),
                                  size_t(launch.smem_bytes),
                                  stream,
                                  attributes,
                                  count};
  const void* arguments[] = {&params, &launch};
  const cudaError_t status =
      cudaLaunchKernelExC(&config, kernel.function, const_cast<void**>(arguments));
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize) {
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
