// The rest of csrc/cuda/runtime.cu, beside the shim's fibers.cpp: a device that Python describes.
#include <atomic>

#include "launch_hook.h"

namespace talu::cuda {
namespace {

DeviceProperties device;
std::atomic<int> call_count;

}  // namespace

const DeviceProperties& get_device_properties(int) {
  ++call_count;
  return device;
}

extern "C" void set_device(int multiprocessors, int threads_per_block, int smem_per_block,
                           int supports_cooperative_launch) {
  device.multiprocessors = multiprocessors;
  device.threads_per_block = threads_per_block;
  device.smem_per_block = smem_per_block;
  device.smem_per_multiprocessor = 228 << 10;
  device.supports_cooperative_launch = supports_cooperative_launch;
}

extern "C" void reject_cooperative_launches(int rejects) { rejects_cooperative_launches = rejects; }
extern "C" int get_call_count() { return call_count; }
extern "C" int get_cooperative_launch_count() { return cooperative_launch_count; }

}  // namespace talu::cuda
