// Times BatchNorm's and TaLU's kernels under every launch configuration, beside the default one.
// Prints the fastest three of each reduction strategy in microseconds, as (threads per tile,
// threads, splits).
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <ranges>
#include <stdexcept>
#include <vector>

#include "cuda/launch.h"
#include "cuda/tiling.h"

namespace talu::cuda {
namespace {

// Calls rotate through this much memory per operand, so that none finds its input in L2.
constexpr size_t kPoolBytes = size_t(1) << 30;
constexpr size_t kWorkspaceBytes = size_t(64) << 20;
constexpr int kMaxChannels = 2048, kMaxCalls = 12, kReplays = 4;
constexpr const char* kStrategyNames[] = {"block", "grid", "two-kernel"};

struct Layer {
  int64_t batch, channels, side;
};
constexpr Layer kLayers[] = {{512, 32, 32},   {512, 64, 16},  {512, 128, 8},  {128, 64, 56},
                             {128, 256, 56},  {128, 128, 28}, {128, 512, 28}, {128, 256, 14},
                             {128, 1024, 14}, {128, 512, 7},  {128, 2048, 7}};

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Each 16-bit half is a bfloat16 between 0.25 and 4 in magnitude, and so is the whole as a float.
__global__ void fill_random(uint32_t* words) {
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  uint32_t hash = uint32_t(index + reinterpret_cast<uintptr_t>(words) / 4) * 2654435761u;
  hash = (hash ^ hash >> 15) * 2246822519u;
  words[index] = ((hash ^ hash >> 13) & 0x81ff81ff) + 0x3e803e80;
}

char* allocate_random(size_t bytes) {
  uint32_t* words;
  check(cudaMalloc(&words, bytes));
  fill_random<<<bytes / 1024, 256>>>(words);
  check(cudaDeviceSynchronize());
  return reinterpret_cast<char*>(words);
}

class Sweep {
 public:
  Sweep() {
    check(cudaStreamCreate(&stream_));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&end_));
  }

  void run_layer(OpKind op, Dtype dtype, Geometry geometry) {
    KernelParams params{op, dtype, geometry};
    params.operands[kInput] = input_;
    params.operands[kGrad] = grad_;
    params.operands[kOutput] = params.operands[kGradInput] = output_;
    params.stats = stats_;
    params.eps = 1e-5;
    params.training = true;
    const bool is_forward = op == OpKind::kNormTalu || op == OpKind::kTalu;
    if (!is_forward) {
      params.grad_weight = {stats_ + kStatsRows * kMaxChannels, 1};
      params.grad_alpha = {stats_ + (kStatsRows + 1) * kMaxChannels, 0};
    }
    const KernelInfo kernel = find_kernel(params, device_);
    const LaunchConfig default_config = choose_launch_config(params, kernel, device_);
    DeviceProperties without_pdl = device_;
    without_pdl.supports_pdl = false;
    std::printf("  %s: no PDL %.1f, default", is_forward ? "forward " : "backward",
                measure(params, kernel, default_config, without_pdl));
    print(measure(params, kernel, default_config, device_), default_config);
    const std::vector<float> expected = read_sums(params);

    for (int strategy = 0; strategy < 3; ++strategy) {
      std::multimap<float, LaunchConfig> configs_by_time;
      for (const LaunchConfig& config : list_configs(params, kernel, ReductionStrategy(strategy))) {
        const float time = measure(params, kernel, config, device_);
        if (!std::ranges::equal(read_sums(params), expected, [](float a, float b) {
              return std::abs(a - b) <= 1e-4 * std::abs(b) + 0.05;
            })) {
          throw std::runtime_error("a launch configuration changed the result");
        }
        configs_by_time.emplace(time, config);
      }
      for (const auto& [time, config] : configs_by_time | std::views::take(3)) print(time, config);
    }
    std::printf("\n");
  }

 private:
  static void print(float time, const LaunchConfig& config) {
    std::printf(" | %s %.1f (%d,%d,%d)", kStrategyNames[int(config.strategy)], time,
                config.threads_per_tile, config.threads, config.splits);
  }

  std::vector<LaunchConfig> list_configs(const KernelParams& params, const KernelInfo& kernel,
                                         ReductionStrategy strategy) const {
    using enum ReductionStrategy;
    const Tiling tiling(params, kernel);
    const int max_units = kernel.traversal == Traversal::kPlanar ? 1 : kWarpSize;
    std::vector<LaunchConfig> configs;
    for (int units = 1; units <= max_units; units *= 2) {
      const int width = int(units * tiling.unit_threads);
      const int64_t tiles = tiling.count_tiles(width);
      for (const int threads : {128, 256, 512}) {
        if (width > std::min<int64_t>(tiling.width, threads / 2)) continue;
        const int resident = device_.multiprocessors * (kernel.resident_threads / threads);
        const int fill = int(resident / tiles);
        std::vector<int> candidates[] = {{1}, {fill}, {fill, 2 * fill, 8 * fill, 32 * fill}};
        if (kernel.num_sums == 0) {
          if (strategy != kBlock) continue;
          const int workers = int(tiling.count_vectors() / (threads / width));
          candidates[0] = {workers, workers / 2, workers / 4, workers / 8, fill};
        }
        for (const int splits : candidates[int(strategy)]) {
          if (tiles * splits < resident / 3 || (strategy != kBlock && splits < 2)) continue;
          LaunchConfig config{width, threads, splits, strategy, 0};
          if (strategy != kTwoKernel) {
            config.cached_iterations = count_cacheable_iterations(params, kernel, config, device_);
          }
          if (count_workspace_bytes(params, kernel, config) <= kWorkspaceBytes) {
            configs.push_back(config);
          }
        }
      }
    }
    return configs;
  }

  // The statistics and the weight's gradient, which depend on every element.
  std::vector<float> read_sums(const KernelParams& params) const {
    std::vector<float> sums((kStatsRows + 1) * kMaxChannels);
    check(cudaMemcpy(sums.data(), params.stats, sums.size() * sizeof(float), cudaMemcpyDefault));
    return sums;
  }

  // The microseconds of one call, in the fastest replay of a CUDA graph.
  float measure(KernelParams params, const KernelInfo& kernel, const LaunchConfig& config,
                const DeviceProperties& device) const {
    const size_t bytes = params.geometry.size() * kernel.element_bytes;
    const int calls = int(std::min<size_t>(kMaxCalls, kPoolBytes / bytes));
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int call = 0; call < calls; ++call) {
      run(params, kernel, config, device, workspace_, stream_);
      for (void*& operand : params.operands) {
        if (operand) operand = static_cast<char*>(operand) + bytes;
      }
    }
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&executable, graph));
    float fastest = INFINITY, milliseconds;
    for (int replay = 0; replay < kReplays; ++replay) {
      check(cudaEventRecord(start_, stream_));
      check(cudaGraphLaunch(executable, stream_));
      check(cudaEventRecord(end_, stream_));
      check(cudaEventSynchronize(end_));
      check(cudaEventElapsedTime(&milliseconds, start_, end_));
      fastest = std::min(fastest, milliseconds * 1000 / calls);
    }
    check(cudaGraphExecDestroy(executable));
    check(cudaGraphDestroy(graph));
    return fastest;
  }

  const DeviceProperties& device_ = get_device_properties(0);
  char *input_ = allocate_random(kPoolBytes), *grad_ = allocate_random(kPoolBytes);
  char *output_ = allocate_random(kPoolBytes), *workspace_ = allocate_random(kWorkspaceBytes);
  float* stats_ =
      reinterpret_cast<float*>(allocate_random((kStatsRows + 2) * kMaxChannels * sizeof(float)));
  cudaStream_t stream_;
  cudaEvent_t start_, end_;
};

}  // namespace
}  // namespace talu::cuda

int main() {
  using namespace talu;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  cuda::Sweep sweep;
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat32}) {
    const char* dtype_name = dtype == Dtype::kFloat32 ? "fp32" : "bf16";
    for (const int log2_size : {20, 24, 27}) {
      std::printf("TaLU alone, 2^%d %s\n", log2_size, dtype_name);
      sweep.run_layer(OpKind::kTalu, dtype, {1, 1, 1 << log2_size});
      sweep.run_layer(OpKind::kTaluBackward, dtype, {1, 1, 1 << log2_size});
    }
    for (const bool channels_last : {true, false}) {
      for (const auto [batch, channels, side] : cuda::kLayers) {
        std::printf("%ldx%ldx%ldx%ld %s %s\n", batch, channels, side, side, dtype_name,
                    channels_last ? "NHWC" : "NCHW");
        const Geometry geometry = channels_last ? Geometry{batch * side * side, channels, 1}
                                                : Geometry{batch, channels, side * side};
        sweep.run_layer(OpKind::kNormTalu, dtype, geometry);
        sweep.run_layer(OpKind::kNormTaluBackward, dtype, geometry);
      }
    }
  }
}
