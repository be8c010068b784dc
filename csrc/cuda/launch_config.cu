// Chooses a kernel's launch configuration from the shape and the device. Host code only.
#include <algorithm>
#include <bit>

#include "cuda/launch.h"
#include "cuda/tiling.h"

namespace talu::cuda {
namespace {

// The runtime reserves this much of a multiprocessor's shared memory for each block.
constexpr int kReservedSmemBytes = 1024;
// Bounds the rounding error of a thread's sums.
constexpr int64_t kMaxIterations = 1024;
constexpr int64_t kMaxWorkers = int64_t(1) << 30;
// Some multiprocessors hold only 16 blocks, which smaller ones would leave half empty.
constexpr int kMinThreadsPerBlock = 64;
// Enough to amortize a thread's setup: about 250 instructions, or 900 with the block's reduction.
constexpr int kMinElementsPerThread = 16, kMinElementsPerReducingThread = 32;
constexpr int kCacheLineBytes = 128, kSectorBytes = 32;
// The fraction of threads, and of a wave's blocks, that counts as full.
constexpr double kFullTile = 0.95, kFullWave = 0.9;
// Per multiprocessor: up to the first size latency bounds a reduction, and from the second on
// bandwidth. The rules that use them are from scripts/sweep_launch_configs.cu on an H200.
constexpr int64_t kSmallTensorBytes = 160 << 10, kLargeTensorBytes = 320 << 10;
constexpr int kSmallTensorTileElements = 32;

int next_power_of_two(int64_t count, int maximum) {
  return int(std::min<uint64_t>(std::bit_ceil(uint64_t(count)), maximum));
}

int64_t count_bytes_per_multiprocessor(const KernelParams& params, const KernelInfo& kernel,
                                       const DeviceProperties& device) {
  const int64_t size = params.unpooled_count ? params.unpooled_count * params.geometry.channels
                                             : params.sample_count * params.geometry.size();
  return size * kernel.element_bytes / device.multiprocessors;
}

// The width at which a warp's loads are coalesced and all its threads have work.
int get_preferred_tile_width(const KernelParams& params, const KernelInfo& kernel,
                             const Tiling& tiling, int64_t bytes) {
  const int vectors_per_line = kCacheLineBytes / (kernel.vec_size * kernel.element_bytes);
  if (kernel.traversal == Traversal::kInterleaved) {
    // A narrow tile has fewer partial sums to add, and a wide one reads longer bursts.
    if (!are_sums_read(params, kernel)) return vectors_per_line;
    if (bytes <= kSmallTensorBytes) return kSmallTensorTileElements / kernel.vec_size;
    return bytes < kLargeTensorBytes || tiling.replicas > 1 ? vectors_per_line
                                                            : 2 * vectors_per_line;
  }
  const bool short_runs = params.geometry.inner * kernel.element_bytes < kSectorBytes;
  const int64_t vectors = short_runs ? tiling.run_vectors : tiling.count_vectors();
  // Short channels, as in GroupNorm, share a block, so that its threads have `unroll` loads each.
  const int64_t workers =
      std::max<int64_t>(ceil_div(tiling.count_vectors(), kernel.unroll), vectors_per_line);
  return std::max(kWarpSize / next_power_of_two(vectors, kWarpSize),
                  kMinThreadsPerBlock / next_power_of_two(workers, kMinThreadsPerBlock));
}

// The preferred width, or the next one that idles few threads in the last tile and in each block.
int choose_threads_per_tile(const Tiling& tiling, int preferred, int max_threads) {
  const int unit = int(tiling.unit_threads);
  int best = int(std::min(ceil_div(preferred, unit) * unit, tiling.width));
  const int64_t last = std::min<int64_t>({4 * best, tiling.width, max_threads});
  double best_fill = 0;
  for (int width = best; width <= last && best_fill < kFullTile; width += unit) {
    const double fill = double(tiling.width) / (tiling.count_tiles(width) * width) *
                        (max_threads / width * width) / max_threads;
    if (fill > best_fill) best = width, best_fill = fill;
  }
  return best;
}

// The fewest splits whose blocks fill their waves, or else those that fill them best.
int64_t choose_splits_for_occupancy(int64_t tiles, int64_t resident_blocks, int64_t min_splits,
                                    int64_t max_splits) {
  int64_t best = std::max(min_splits, std::min(resident_blocks / tiles, max_splits));
  double best_fill = 0;
  for (int64_t splits = best; splits <= max_splits && best_fill < kFullWave; ++splits) {
    const int64_t blocks = tiles * splits;
    const double fill = double(blocks) / (ceil_div(blocks, resident_blocks) * resident_blocks);
    if (fill > best_fill) best = splits, best_fill = fill;
  }
  return best;
}

// What a block may use beside its reductions, if the multiprocessor holds as many as registers
// allow.
int count_free_smem_bytes(const KernelParams& params, const KernelInfo& kernel,
                          const LaunchConfig& config, const DeviceProperties& device) {
  const int smem_per_block =
      device.smem_per_multiprocessor / (kernel.resident_threads / config.threads);
  return std::min(smem_per_block - kReservedSmemBytes, device.smem_per_block) -
         make_smem_layout(params, kernel, config).cache_offset;
}

}  // namespace

int count_cacheable_iterations(const KernelParams& params, const KernelInfo& kernel,
                               const LaunchConfig& config, const DeviceProperties& device) {
  const int bytes_per_iteration = count_cache_bytes_per_iteration(kernel, config.threads);
  if (bytes_per_iteration == 0 || params.stages != kAllStages) return 0;
  const int free_bytes = count_free_smem_bytes(params, kernel, config, device);
  return std::max(free_bytes, 0) / bytes_per_iteration / kernel.unroll * kernel.unroll;
}

LaunchConfig choose_launch_config(const KernelParams& params, const KernelInfo& kernel,
                                  const DeviceProperties& device) {
  const Tiling tiling(params, kernel);
  const bool has_sums = are_sums_read(params, kernel);
  // Without sums, small blocks let the hardware balance the load.
  int max_threads =
      std::max(std::min(device.threads_per_block, has_sums ? kMaxThreadsPerBlock : 256),
               next_power_of_two(tiling.unit_threads, kMaxThreadsPerBlock));
  const int64_t bytes = count_bytes_per_multiprocessor(params, kernel, device);
  const int threads_per_tile = choose_threads_per_tile(
      tiling, get_preferred_tile_width(params, kernel, tiling, bytes), max_threads);
  const int64_t vectors = std::max<int64_t>(tiling.count_vectors(), 1);
  const int64_t tiles = params.sample_count * tiling.count_tiles(threads_per_tile);
  // With two blocks on a multiprocessor, one loads while the other reduces. For few tiles, that
  // gains less than twice the partial sums cost.
  const bool is_interleaved = kernel.traversal == Traversal::kInterleaved;
  const int half_block = kMaxThreadsPerBlock / 2;
  if (is_interleaved && tiles > 2 && tiling.replicas == 1 &&
      half_block % threads_per_tile <= (1 - kFullTile) * half_block) {
    max_threads = std::min(max_threads, half_block);
  }
  // Many short channels take smaller blocks, so that fewer waves of threads pay for the setup.
  const int64_t device_threads = device.multiprocessors * kernel.resident_threads;
  while (has_sums && threads_per_tile == 1 && max_threads > 2 * kMinThreadsPerBlock &&
         vectors * kernel.vec_size < kMinElementsPerReducingThread * max_threads &&
         tiles * max_threads / 2 >= kFullWave * device_threads) {
    max_threads /= 2;
  }
  const int64_t useful_threads =
      std::max<int64_t>({kWarpSize, threads_per_tile / tiling.unit_threads * tiling.unit_channels,
                         ceil_div(vectors, kernel.unroll) * threads_per_tile});
  LaunchConfig config{threads_per_tile, next_power_of_two(useful_threads, max_threads), 1,
                      ReductionStrategy::kBlock, 0};
  while (make_smem_layout(params, kernel, config).cache_offset > device.smem_per_block &&
         config.threads / 2 >= std::max(threads_per_tile, kWarpSize)) {
    config.threads /= 2;
  }
  if (!(params.stages & (kReduce | kApply))) return config;

  const int64_t workers = config.threads / threads_per_tile;
  int64_t max_splits = ceil_div(vectors, workers * kernel.unroll);
  const int64_t resident_blocks = device_threads / max_threads;
  if (!has_sums) {
    // A thread takes more iterations to amortize its setup, if enough blocks remain.
    const int64_t rounds =
        std::clamp<int64_t>(tiles * max_splits / resident_blocks, 1,
                            ceil_div(kMinElementsPerThread, kernel.unroll * kernel.vec_size));
    config.splits = int(std::min(ceil_div(max_splits, rounds), kMaxWorkers / workers));
    return config;
  }
  if (bytes <= kSmallTensorBytes) {
    // One wave, and no barrier across blocks if every multiprocessor has a channel anyway.
    const bool has_enough_tiles = !is_interleaved && tiles >= kFullWave * device.multiprocessors;
    max_splits = has_enough_tiles ? 1 : std::clamp<int64_t>(resident_blocks / tiles, 1, max_splits);
  }
  const int64_t min_splits = ceil_div(vectors, workers * kMaxIterations);
  config.splits = int(choose_splits_for_occupancy(tiles, resident_blocks, min_splits, max_splits));
  const bool has_partials = config.splits * tiling.replicas > 1;
  const bool can_sync_grid = device.supports_cooperative_launch &&
                             !params.may_overlap_collectives &&
                             tiles * config.splits <= resident_blocks &&
                             count_free_smem_bytes(params, kernel, config, device) >= 0;
  if (can_sync_grid && (has_partials || params.sums_alpha_across_channels())) {
    config.strategy = ReductionStrategy::kGrid;
  } else if (has_partials) {
    config.strategy = ReductionStrategy::kTwoKernel;
    return config;
  }
  config.cached_iterations = count_cacheable_iterations(params, kernel, config, device);
  return config;
}

}  // namespace talu::cuda
