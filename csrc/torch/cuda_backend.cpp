// The Backend that a CUDA library exports: launches on torch's current stream.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/backend.h"
#include "torch/backend.h"

namespace talu::binding {
namespace {

void run_kernels(const KernelParams& params, int device_index) {
  const c10::cuda::CUDAGuard guard(device_index);
  const cuda::DeviceProperties& device = cuda::get_device_properties(device_index);
  const cuda::KernelInfo kernel = cuda::find_kernel(params, device);
  const cuda::LaunchConfig config = cuda::choose_launch_config(params, kernel, device);
  // The caching allocator reuses memory in stream order, so it may be freed once queued.
  const size_t bytes = cuda::count_workspace_bytes(params, kernel, config);
  const c10::DataPtr workspace =
      bytes ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : c10::DataPtr();
  cuda::run(params, kernel, config, device, workspace.get(),
            c10::cuda::getCurrentCUDAStream(device_index).stream());
}

void run_groups(const KernelParams& params, const GroupParams& groups, int device_index) {
  const c10::cuda::CUDAGuard guard(device_index);
  run_group_stages(
      params, groups, [&](const KernelParams& call) { run_kernels(call, device_index); },
      [&] { cuda::merge_groups(groups, c10::cuda::getCurrentCUDAStream(device_index).stream()); });
}

}  // namespace

// A GPU is memory-bound, so it recomputes the argmax.
extern "C" [[gnu::visibility("default")]] const Backend talu_cuda_backend = {
    .recomputes_argmax = true, .run = run_kernels, .run_groups = run_groups};

}  // namespace talu::binding
