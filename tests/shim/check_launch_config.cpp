// Checks the loads and the occupancy that an H100 is given, for every channel count.
#include <cstdio>
#include <initializer_list>

#include "cuda/launch.h"
#include "cuda/tiling.h"

namespace talu::cuda {
namespace {

constexpr DeviceProperties kH100{132, 512, 227 << 10, 228 << 10, 1, false, true};
int failure_count = 0;

void expect(bool condition, const char* message, const KernelParams& params) {
  if (condition) return;
  const auto [outer, channels, inner] = params.geometry;
  std::printf("[%ld, %ld, %ld] of dtype %d: %s\n", long(outer), long(channels), long(inner),
              int(params.dtype), message);
  ++failure_count;
}

void check_occupancy(const KernelParams& params) {
  const KernelInfo kernel = find_kernel(params, kH100);
  const LaunchConfig config = choose_launch_config(params, kernel, kH100);
  const Tiling tiling(params, kernel);
  const int64_t resident_blocks =
      kH100.multiprocessors * (kernel.resident_threads / config.threads);
  const int64_t blocks = tiling.count_tiles(config.threads_per_tile) * config.splits;
  // A partial last tile counts as a fraction of a block.
  const double full_blocks = double(tiling.width) / config.threads_per_tile * config.splits;
  const double block_fill = full_blocks / (ceil_div(blocks, resident_blocks) * resident_blocks);
  expect(block_fill >= 0.85, "the waves of blocks are less than 85% full", params);
  // A tile of folded rows has a fixed width, which may divide the block badly.
  const double thread_fill = 1 - double(config.threads % config.threads_per_tile) / config.threads;
  const bool is_folded = tiling.rows != params.geometry.outer;
  expect(is_folded ? thread_fill > 0.5 : block_fill * thread_fill >= 0.85,
         "too many threads are idle", params);
}

void check_launch_configs(Dtype dtype) {
  for (int64_t channels = 2; channels <= 2560; ++channels) {
    for (const Geometry geometry : {Geometry{1024, channels, 3136}, {1024 * 3136, channels, 1}}) {
      check_occupancy({OpKind::kNormTaluBackward, dtype, geometry});
    }
  }
  for (const Geometry geometry : {Geometry{128, 512, 49},
                                  {128, 256, 196},
                                  {32, 192, 289},
                                  {32, 64, 1225},
                                  {32 * 784, 58, 1},
                                  {32 * 196, 116, 1},
                                  {8 * 50176, 3, 1}}) {
    const KernelParams params{OpKind::kNormTalu, dtype, geometry};
    const KernelInfo kernel = find_kernel(params, kH100);
    expect(kernel.vec_size * kernel.element_bytes == kVectorBytes, "loads are not vectorized",
           params);
  }
}

}  // namespace
}  // namespace talu::cuda

int main() {
  talu::cuda::check_launch_configs(talu::Dtype::kBFloat16);
  talu::cuda::check_launch_configs(talu::Dtype::kFloat32);
  std::printf("%d wrong\n", talu::cuda::failure_count);
  return talu::cuda::failure_count > 0;
}
