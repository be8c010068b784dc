// Checks the CUDA kernels, on devices so small that little tensors reach every reduction strategy.
// The host compiler builds it on the shim; nvcc builds it to run under compute-sanitizer.
#include "check_ops.h"
#include "cuda/backend.h"
#include "cuda/tiling.h"

namespace talu::check {
namespace {

constexpr cuda::DeviceProperties kDevices[] = {
    {3, 64, 16 << 10, 256 << 10, true, false},
    {5, 64, 16 << 10, 256 << 10, false, true},
};

std::map<std::string, int> launch_counts;

// On a GPU, removes the features that it or the compiled code lacks.
cuda::DeviceProperties limit_to_hardware(cuda::DeviceProperties device) {
#ifdef __CUDACC__
  const cuda::DeviceProperties& hardware = cuda::get_device_properties(0);
  device.supports_cooperative_launch &= hardware.supports_cooperative_launch;
  device.supports_pdl &= hardware.supports_pdl;
#endif
  return device;
}

struct CudaBackend {
  static constexpr bool kRecomputesArgmax = true;
  const cuda::DeviceProperties device;

  void run_groups(const KernelParams& params, const GroupParams& groups) const {
    run_group_stages(
        params, groups, [&](const KernelParams& call) { run(call); },
        [&] { cuda::merge_groups(groups, nullptr); });
  }

  void run(const KernelParams& params) const {
    const cuda::KernelInfo kernel = cuda::find_kernel(params, device);
    const cuda::LaunchConfig config = cuda::choose_launch_config(params, kernel, device);
    const Bytes workspace(cuda::count_workspace_bytes(params, kernel, config));
    cuda::run(params, kernel, config, device, workspace.data(), nullptr);

    constexpr const char* kStrategyNames[] = {"block", "grid", "two-kernel"};
    std::string name = params.operands[kInput + 1] ? "pooling "
                       : params.sample_count > 1   ? "samples "
                                                   : "";
    name += kernel.traversal == cuda::Traversal::kInterleaved ? "interleaved "
            : kernel.vec_size > 1                             ? "planar "
            : kernel.traversal == cuda::Traversal::kPaired    ? "paired "
                                                              : "scalar ";
    if (cuda::Tiling(params, kernel).replicas > 1) name += "replicated ";
    name += kStrategyNames[int(config.strategy)];
    ++launch_counts[name + (config.cached_iterations > 0 ? " cached" : "")];
  }
};

// Stops at the first shape that fails.
template <class T>
void check_cuda(T) {
  const auto check_devices = [](auto check) {
    for (size_t i = 0; i < std::size(kDevices) && failure_count == 0; ++i) {
      CudaBackend backend{limit_to_hardware(kDevices[i])};
      check(Checker<T, CudaBackend>(backend));
    }
  };
  for (const Shape& shape : kShapes) {
    check_devices([&](auto checker) {
      checker.check_single_pass_ops(shape);
      checker.check_two_pass_ops(shape);
    });
  }
  for (const GroupShape& shape : kGroupShapes) {
    check_devices([&](auto checker) { checker.check_group_norm_ops(shape); });
  }
  for (const Image& image : kImages) {
    check_devices([&](auto checker) { checker.check_pooling_ops(image); });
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
