// Checks the CUDA kernels, on devices so small that little tensors reach every reduction strategy.
// The host compiler builds it on the shim; nvcc builds it to run under compute-sanitizer.
#include "check_ops.h"
#include "cuda/backend.h"

namespace talu::check {
namespace {

constexpr cuda::DeviceProperties kDevices[] = {
    {3, 64, 16 << 10, 256 << 10, 1, false, false},
    {3, 64, 16 << 10, 256 << 10, 1, true, false},
    {2, 64, 16 << 10, 256 << 10, 4, true, true},
};

std::map<std::string, int> launch_counts;

struct CudaBackend {
  static constexpr bool kRecomputesPooling = true;
  const cuda::DeviceProperties& device;

  void run(const KernelParams& params) const {
    const cuda::KernelInfo kernel = cuda::find_kernel(params, device);
    const cuda::LaunchConfig config = cuda::choose_launch_config(params, kernel, device);
    const Bytes workspace(cuda::count_workspace_bytes(params, kernel, config));
    cuda::run(params, kernel, config, device, workspace.data(), nullptr);

    constexpr const char* kStrategyNames[] = {"block", "cluster", "grid", "two-kernel"};
    std::string name = params.operands[kInput + 1] ? "pooling " : "";
    name += kernel.vec_size == 1                           ? "scalar "
            : kernel.traversal == cuda::Traversal::kPlanar ? "planar "
                                                           : "interleaved ";
    name += kStrategyNames[int(config.strategy)];
    ++launch_counts[name + (config.cached_iterations > 0 ? " cached" : "")];
  }
};

template <class T>
void check_cuda(T) {
  for (const cuda::DeviceProperties& device : kDevices) {
    CudaBackend backend{device};
    Checker<T, CudaBackend> checker(backend);
    for (const Shape& shape : kShapes) {
      if (&device == kDevices) checker.check_single_pass_ops(shape);
      checker.check_two_pass_ops(shape);
    }
    for (const Image& image : kImages) checker.check_pooling_ops(image);
  }
}

}  // namespace
}  // namespace talu::check

int main(int argc, char** argv) {
  using namespace talu::check;
  const int status = check_dtypes(argc, argv, [](auto type) { check_cuda(type); });
  for (const auto& [name, count] : launch_counts)
    std::printf("launch %s: %d\n", name.c_str(), count);
  return status;
}
