// Registers the CUDA kernels. They are a library of their own, so that CPU users never need nvcc.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/backend.h"
#include "torch/ops/normalization.h"
#include "torch/ops/pointwise.h"

namespace talu::binding {
namespace {

struct CudaBackend {
  using Guard = c10::cuda::CUDAGuard;

  // A GPU is memory-bound, so a pooling op's backward finds each window's maximum in both passes.
  static constexpr bool kRecomputesArgmax = true;

  static void run(const KernelParams& params) {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    const cuda::DeviceProperties& device = cuda::get_device_properties(stream.device_index());
    const cuda::KernelInfo kernel = cuda::find_kernel(params, device);
    const cuda::LaunchConfig config = cuda::choose_launch_config(params, kernel, device);
    // The caching allocator reuses memory in stream order, so it may be freed once queued.
    const size_t bytes = cuda::count_workspace_bytes(params, kernel, config);
    const c10::DataPtr workspace =
        bytes ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : c10::DataPtr();
    cuda::run(params, kernel, config, device, workspace.get(), stream.stream());
  }

  static void merge_groups(const GroupParams& params) {
    cuda::merge_groups(params, c10::cuda::getCurrentCUDAStream().stream());
  }

  static void prepare_output(const Tensor&) {}
};

}  // namespace

TORCH_LIBRARY_IMPL(talu_cuda, CUDA, library) {
  PointwiseKernels<CudaBackend>::register_kernels(library);
  NormKernels<CudaBackend>::register_kernels(library);
}

}  // namespace talu::binding
