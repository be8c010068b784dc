// Turns a launch configuration into one or two launches. Host code only.
#include <algorithm>
#include <bit>
#include <stdexcept>

#include "cuda/runtime.h"
#include "cuda/tiling.h"

namespace talu::cuda {
namespace {

int align_to_vector(size_t bytes) { return int(ceil_div(bytes, kVectorBytes)) * kVectorBytes; }

size_t count_alpha_partial_bytes(const KernelParams& params, int64_t blocks) {
  return params.sums_alpha_across_channels() ? blocks * sizeof(double) : 0;
}

LaunchParams make_launch_params(const KernelParams& params, const KernelInfo& kernel,
                                const LaunchConfig& config) {
  const Tiling tiling(params, kernel);
  const bool interleaved = kernel.traversal == Traversal::kInterleaved;
  LaunchParams launch{};
  launch.has_sums = are_sums_read(params, kernel);
  launch.threads_per_tile = config.threads_per_tile;
  launch.workers_per_block = config.threads / config.threads_per_tile;
  launch.samples = unsigned(params.sample_count);
  launch.tiles = unsigned(tiling.count_tiles(config.threads_per_tile));
  launch.splits = config.splits;
  launch.partial_blocks = launch.count_blocks();
  launch.channel_columns = interleaved ? unsigned(params.geometry.inner) : 1;
  launch.partial_terms = unsigned(config.splits * tiling.replicas);
  launch.channels = params.geometry.channels;
  launch.replicated_channels = launch.channels * tiling.replicas;

  launch.width = tiling.width;
  launch.sample_stride = tiling.rows * tiling.row_stride;
  launch.row_stride = tiling.row_stride;
  launch.run_vectors = tiling.run_vectors;
  launch.skip = tiling.row_stride - tiling.run_vectors;
  launch.peeled = unsigned(tiling.peeled);
  const bool single_run = !interleaved && (tiling.rows <= 1 || tiling.run_vectors == 0);
  if (!single_run && tiling.run_vectors > INT32_MAX) {
    throw std::length_error("talu_cuda: input has a channel with runs of 2^31 elements or more");
  }
  launch.wrap = single_run ? UINT32_MAX : unsigned(tiling.run_vectors);
  const auto make_stride = [&](int64_t vectors) {
    if (single_run) return Stride{vectors, 0};
    const int64_t run = tiling.run_vectors, columns = (vectors % run + run) % run;
    return Stride{(vectors - columns) / run * tiling.row_stride + columns, unsigned(columns)};
  };
  const int64_t workers = int64_t(launch.workers_per_block) * config.splits;
  launch.iterations = int(ceil_div(tiling.count_vectors(), workers));
  launch.last_workers = unsigned(tiling.count_vectors() - (launch.iterations - 1) * workers);
  launch.next = make_stride(workers);
  launch.previous = make_stride(-workers);
  launch.to_last =
      make_stride((ceil_div(launch.iterations, kernel.unroll) * kernel.unroll - 1) * workers);
  const bool paired = kernel.traversal == Traversal::kPaired;
  for (int i = paired; i < kMaxGaps; ++i) {
    if (params.gaps[i].size == 0) continue;
    const uint64_t run = params.gaps[i].run / kernel.vec_size;
    const int64_t size = params.gaps[i].size / (kernel.vec_size << paired);
    const uint32_t shift = kernel.has_32_bit_offsets ? uint32_t(std::bit_width(run - 1)) : 0;
    const uint32_t multiplier = uint32_t(ceil_div(int64_t(1) << (31 + shift), run));
    launch.gaps[i] = {run, UINT64_MAX / run, size, multiplier, shift};
  }

  launch.cached_iterations = config.cached_iterations;
  launch.smem = make_smem_layout(params, kernel, config);
  launch.smem_bytes =
      launch.smem.cache_offset + std::min(config.cached_iterations, launch.iterations) *
                                     count_cache_bytes_per_iteration(kernel, config.threads);
  return launch;
}

}  // namespace

SmemLayout make_smem_layout(const KernelParams& params, const KernelInfo& kernel,
                            const LaunchConfig& config) {
  const Tiling tiling(params, kernel);
  const int width = config.threads_per_tile;
  SmemLayout smem{};
  smem.tile_channels = int(width / tiling.unit_threads * tiling.unit_channels);
  smem.tile_columns = kernel.traversal == Traversal::kInterleaved ? width * kernel.vec_size : width;
  smem.uses_shuffles = kWarpSize % width == 0;
  smem.groups = config.threads / (smem.uses_shuffles ? kWarpSize : width);
  const int num_sums = are_sums_read(params, kernel) ? kernel.num_sums : 0;
  smem.constants_offset = align_to_vector(num_sums * smem.tile_channels * sizeof(double));
  smem.scratch_offset =
      smem.constants_offset + align_to_vector(get_constants_stride(kernel.num_constants) *
                                              smem.tile_channels * kernel.scalar_bytes);
  // Block::reduce_grad_alpha reuses the scratch for one double per warp.
  const size_t scratch_bytes =
      std::max<size_t>(num_sums * smem.groups * smem.tile_columns * kernel.scalar_bytes,
                       config.threads / kWarpSize * sizeof(double));
  smem.cache_offset = smem.scratch_offset + align_to_vector(scratch_bytes);
  return smem;
}

size_t count_workspace_bytes(const KernelParams& params, const KernelInfo& kernel,
                             const LaunchConfig& config) {
  if (!are_sums_read(params, kernel)) return 0;
  const Tiling tiling(params, kernel);
  const int64_t blocks =
      params.sample_count * tiling.count_tiles(config.threads_per_tile) * config.splits;
  const int64_t terms = config.splits * tiling.replicas;
  const size_t bytes_per_term = params.count_channels() * kernel.num_sums * kernel.scalar_bytes;
  return count_alpha_partial_bytes(params, blocks) + (terms > 1 ? terms * bytes_per_term : 0);
}

void run(const KernelParams& params, const KernelInfo& kernel, const LaunchConfig& config,
         const DeviceProperties& device, void* workspace, CUstream_st* stream) {
  LaunchParams launch = make_launch_params(params, kernel, config);
  launch.alpha_partials = static_cast<double*>(workspace);
  launch.partials =
      static_cast<char*>(workspace) + count_alpha_partial_bytes(params, launch.partial_blocks);
  unsigned remaining = params.stages & ((kernel.num_sums ? kReduce | kFinalize : 0) |
                                        (kernel.has_apply_pass ? kApply : 0));
  if (launch.has_sums && params.sums_alpha_across_channels()) remaining |= kReduceGradAlpha;

  const auto launch_stages = [&](unsigned stages, ReductionStrategy strategy) {
    launch.stages = remaining & stages;
    launch.strategy = strategy;
    launch.reversed = !(launch.stages & kReduce);
    if (!launch_kernel(kernel, params, launch, config.threads, device, stream)) return false;
    remaining &= ~stages;
    return true;
  };
  // The driver rejects a cooperative launch if the context has only a part of the GPU.
  if (config.strategy == ReductionStrategy::kGrid && launch_stages(remaining, config.strategy)) {
    return;
  }
  const bool has_partials = launch.has_sums && launch.partial_terms > 1;
  if (!has_partials) launch_stages(kAllStages, ReductionStrategy::kBlock);
  launch.cached_iterations = 0;
  launch.smem_bytes = launch.smem.cache_offset;
  if (has_partials) launch_stages(kReduce, ReductionStrategy::kBlock);
  if (!remaining) return;
  if (!(remaining & kApply)) launch.splits = 1;
  if (remaining == kReduceGradAlpha) launch.samples = launch.tiles = 1;
  launch_stages(remaining, ReductionStrategy::kBlock);
}

}  // namespace talu::cuda
