// Checks the launches that real GPUs are given, for every channel count, and runs no kernel.
// The command line names the GPUs.
#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <string>

#include "cuda/tiling.h"
#include "launch_hook.h"

namespace talu::cuda {
namespace {

constexpr int64_t kMaxChannels = 4096;
constexpr Dtype kDtypes[] = {Dtype::kFloat64, Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16};

// From the CUDA programming guide's table of technical specifications per compute capability.
struct Gpu {
  int major, multiprocessors;
  int threads_per_multiprocessor, blocks_per_multiprocessor;
  int smem_kib_per_block, smem_kib_per_multiprocessor;

  DeviceProperties get_properties() const {
    return {multiprocessors,
            kMaxThreadsPerBlock,
            smem_kib_per_block << 10,
            smem_kib_per_multiprocessor << 10,
            true,
            major >= 9};
  }

  int64_t count_resident_blocks(const KernelInfo& kernel, int threads, int smem_bytes) const {
    const int reserved_smem = (smem_kib_per_multiprocessor - smem_kib_per_block) << 10;
    return multiprocessors *
           std::min({blocks_per_multiprocessor,
                     std::min(threads_per_multiprocessor, kernel.resident_threads) / threads,
                     (smem_kib_per_multiprocessor << 10) / (smem_bytes + reserved_smem)});
  }
};

const std::map<std::string, Gpu> kGpus{
    {"sm_75", {7, 40, 1024, 16, 64, 64}},      // T4
    {"sm_80", {8, 108, 2048, 32, 163, 164}},   // A100
    {"sm_86", {8, 82, 1536, 16, 99, 100}},     // RTX 3090
    {"sm_90", {9, 132, 2048, 32, 227, 228}},   // H100
    {"sm_120", {12, 170, 1536, 24, 99, 100}},  // RTX 5090
};

int64_t launch_count = 0, failure_count = 0;

void expect(bool condition, const char* message, const KernelParams& params) {
  if (condition || ++failure_count > 20) return;
  const Geometry& geometry = params.geometry;
  std::printf("[%ld, %ld, %ld], op %d, dtype %d, stages %u: %s\n", long(geometry.outer),
              long(geometry.channels), long(geometry.inner), int(params.op), int(params.dtype),
              params.stages, message);
}

void plan_launches(const KernelParams& params, const KernelInfo& kernel,
                   const DeviceProperties& device) {
  alignas(kVectorBytes) static char workspace[kVectorBytes];
  run(params, kernel, choose_launch_config(params, kernel, device), device, workspace, nullptr);
}

void check_limits(const Gpu& gpu, const KernelParams& params, const KernelInfo& kernel,
                  const LaunchParams& launch, int threads) {
  ++launch_count;
  const int64_t blocks = int64_t(launch.samples) * launch.tiles * launch.splits;
  expect(0 < blocks && blocks <= INT32_MAX, "the block count is out of range", params);
  expect(threads % kWarpSize == 0 && threads <= kMaxThreadsPerBlock && launch.workers_per_block > 0,
         "the thread count is out of range", params);
  expect(launch.smem_bytes <= gpu.smem_kib_per_block << 10, "too much shared memory", params);
  if (launch.strategy == ReductionStrategy::kGrid) {
    expect(blocks <= gpu.count_resident_blocks(kernel, threads, launch.smem_bytes),
           "the blocks of a cooperative launch are not all resident", params);
  }
}

// A pooling op's geometry is its output's, which is square here.
KernelParams make_params(OpKind op, Dtype dtype, int64_t batch, int64_t channels, int64_t side,
                         bool channels_last) {
  alignas(kVectorBytes) static char memory[kVectorBytes];
  const int64_t plane = side * side;
  KernelParams params{op, dtype,
                      channels == 1   ? Geometry{1, 1, batch * plane}
                      : channels_last ? Geometry{batch * plane, channels, 1}
                                      : Geometry{batch, channels, plane}};
  params.grad_alpha = {memory, 0};
  if (op < OpKind::kNormTaluPool) return params;
  const int64_t step = channels_last ? channels : 1;
  params.gaps[0] = {step, step};
  params.gaps[1] = {step * side, 2 * step * side};
  return params;
}

void check_every_op(const Gpu& gpu) {
  KernelParams params;
  launch_hook = [&](const KernelInfo& kernel, const LaunchParams& launch, int threads) {
    check_limits(gpu, params, kernel, launch, threads);
  };
  const DeviceProperties device = gpu.get_properties();
  for (int op = 0; op <= int(OpKind::kTaluNormPoolBackwardElemt); ++op) {
    for (const Dtype dtype : kDtypes) {
      for (int64_t channels = 1; channels <= kMaxChannels; ++channels) {
        for (const bool channels_last : {false, true}) {
          // The planes are 7x7, 3x3 and 16x16 in turn. NHWC has enough rows to fold.
          const int64_t side = channels_last ? 8 : std::array{7, 3, 16}[channels % 3];
          params = make_params(OpKind(op), dtype, 64, channels, side, channels_last);
          plan_launches(params, find_kernel(params, device), device);
        }
      }
    }
  }
}

// Every block sums its channels' partial sums again, from L2. Fewer channels make fewer tiles
// with more splits each, and a tensor of under 6 MB, for which the fraction is larger.
void check_partial_sum_traffic(const Gpu& gpu, Dtype dtype) {
  constexpr int kPasses = 5;  // Of BatchNorm's backward over a full-size tensor.
  const DeviceProperties device = gpu.get_properties();
  for (int64_t channels = 768; channels <= kMaxChannels; ++channels) {
    const KernelParams params{OpKind::kNormTaluBackward, dtype, {4096, channels, 1}};
    launch_hook = [&](const KernelInfo& kernel, const LaunchParams& launch, int) {
      if (!(launch.stages & kFinalize) || launch.partial_terms == 1) return;
      const double bytes = double(launch.tiles) * launch.splits * launch.partial_terms *
                           launch.smem.tile_channels * kernel.num_sums * kernel.scalar_bytes;
      expect(bytes <= 0.1 * kPasses * params.geometry.size() * kernel.element_bytes,
             "the partial sums are more than 10% of the traffic", params);
    };
    plan_launches(params, find_kernel(params, device), device);
  }
}

void check_occupancy(const DeviceProperties& device, const KernelParams& params) {
  const KernelInfo kernel = find_kernel(params, device);
  const LaunchConfig config = choose_launch_config(params, kernel, device);
  const Tiling tiling(params, kernel);
  const int64_t resident_blocks =
      device.multiprocessors * (kernel.resident_threads / config.threads);
  const int64_t blocks = tiling.count_tiles(config.threads_per_tile) * config.splits;
  // A partial last tile counts as a fraction of a block.
  const double full_blocks = double(tiling.width) / config.threads_per_tile * config.splits;
  const double block_fill = full_blocks / (ceil_div(blocks, resident_blocks) * resident_blocks);
  const double thread_fill = 1 - double(config.threads % config.threads_per_tile) / config.threads;
  expect(block_fill >= 0.85, "the waves of blocks are less than 85% full", params);
  expect(thread_fill >= 0.85, "more than 15% of a block's threads are idle", params);
}

void check_utilization(const Gpu& gpu, Dtype dtype) {
  const DeviceProperties device = gpu.get_properties();
  for (int64_t channels = 2; channels <= kMaxChannels; ++channels) {
    for (const Geometry geometry : {Geometry{1024, channels, 3136}, {1024 * 3136, channels, 1}}) {
      check_occupancy(device, {OpKind::kNormTaluBackward, dtype, geometry});
    }
  }
  for (const Geometry geometry : {Geometry{128, 512, 49},
                                  {128, 256, 196},
                                  {32, 192, 289},
                                  {32, 64, 1225},
                                  {64 * 784, 58, 1},
                                  {64 * 196, 116, 1},
                                  {8 * 50176, 3, 1},
                                  {4096, 1500, 1},
                                  {4096, 1001, 1}}) {
    const KernelParams params{OpKind::kNormTalu, dtype, geometry};
    const KernelInfo kernel = find_kernel(params, device);
    expect(kernel.vec_size * kernel.element_bytes == kVectorBytes, "loads are not vectorized",
           params);
  }
}

// 32-bit offsets must address every window, or the kernel must be the scalar one.
void check_pooling_offsets(const Gpu& gpu, Dtype dtype) {
  const DeviceProperties device = gpu.get_properties();
  for (int64_t side = 1; side <= 300; ++side) {
    for (const int64_t windows : {1 << 20, 1 << 29}) {
      const KernelParams params =
          make_params(OpKind::kNormTaluPool, dtype, windows / 4 / side / side, 4, side, false);
      launch_hook = [&](const KernelInfo& kernel, const LaunchParams& launch, int) {
        expect(kernel.traversal == Traversal::kPaired, "an even width takes scalar loads", params);
        const VectorGap gap = launch.gaps[1];
        const uint64_t last_run = params.geometry.size() / kernel.vec_size - gap.run;
        for (const uint64_t offset : {last_run - 1, last_run, last_run + gap.run - 1}) {
          expect((2 * offset * gap.multiplier) >> (32 + gap.shift) == offset / gap.run,
                 "the division by a gap's run is inexact", params);
        }
      };
      plan_launches(params, find_kernel(params, device), device);
    }
    for (const bool channels_last : {false, true}) {
      const KernelParams params = make_params(OpKind::kNormTaluPool, dtype,
                                              (1 << 30) / side / side + 1, 4, side, channels_last);
      expect(!find_kernel(params, device).has_32_bit_offsets, "the offsets overflow", params);
    }
  }
}

// Hiding the latency of memory takes about 16 KiB of loads in flight per multiprocessor.
void check_group_norm_utilization(const Gpu& gpu, Dtype dtype) {
  const DeviceProperties device = gpu.get_properties();
  KernelParams params;
  launch_hook = [&](const KernelInfo& kernel, const LaunchParams& launch, int threads) {
    check_limits(gpu, params, kernel, launch, threads);
    if (!(launch.stages & (kReduce | kApply))) return;
    const int64_t blocks = std::min<int64_t>(
        launch.count_blocks(), gpu.count_resident_blocks(kernel, threads, launch.smem_bytes));
    const int64_t loads = blocks * launch.workers_per_block * launch.threads_per_tile *
                          std::min(kernel.unroll, launch.iterations) *
                          (params.op == OpKind::kNormTalu ? 1 : 2);
    expect(loads * kernel.vec_size * kernel.element_bytes >= gpu.multiprocessors * 16 << 10,
           "too few loads are in flight", params);
  };
  for (const int64_t batch : {1, 2, 8, 64, 512}) {
    for (const int64_t channels : {32, 128, 320, 1280}) {
      for (const int64_t plane : {64, 256, 1024, 4096, 65536}) {
        if (batch * channels * plane < 1 << 22) continue;
        for (const OpKind op : {OpKind::kNormTalu, OpKind::kNormTaluBackward}) {
          for (const unsigned stages : {kReduce | kFinalize, kFinalize | kApply, +kAllStages}) {
            params = {op, dtype, {1, batch * channels, plane}, stages};
            plan_launches(params, find_kernel(params, device), device);
            params.geometry = {plane, channels, 1};
            params.sample_count = batch;
            plan_launches(params, find_kernel(params, device), device);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace talu::cuda

int main(int argc, char** argv) {
  using namespace talu::cuda;
  for (int i = 1; i < argc; ++i) {
    const Gpu& gpu = kGpus.at(argv[i]);
    check_every_op(gpu);
    for (const talu::Dtype dtype : {talu::Dtype::kBFloat16, talu::Dtype::kFloat32}) {
      check_partial_sum_traffic(gpu, dtype);
      check_utilization(gpu, dtype);
      check_pooling_offsets(gpu, dtype);
      check_group_norm_utilization(gpu, dtype);
    }
  }
  std::printf("%ld launches, %ld wrong\n", long(launch_count), long(failure_count));
  return failure_count > 0;
}
