// GroupNorm's step between its two launches, with a warp per task.
#include "core/group_norm.h"
#include "cuda/math.cuh"
#include "cuda/runtime.h"

namespace talu::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;

struct WarpLanes {
  static constexpr int count = kWarpSize;
  unsigned index;

  TALU_KERNEL_INLINE double sum(double value) const {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value += shuffle_xor(value, distance);
    }
    return value;
  }
};

void TALU_KERNEL(kWarpsPerBlock* kWarpSize, 1) run_group_tasks(const GroupParams params) {
  const int64_t task = int64_t(block_index()) * kWarpsPerBlock + thread_index() / kWarpSize;
  grid_dependency_wait();
  if (task >= params.count_tasks()) return;
  run_group_task<Math<float>>(params, task, WarpLanes{thread_index() % kWarpSize});
}

}  // namespace

void merge_groups(const GroupParams& params, CUstream_st* stream) {
  const unsigned blocks = unsigned(ceil_div(params.count_tasks(), kWarpsPerBlock));
  if (blocks == 0) return;
  launch_kernel(run_group_tasks, params, blocks, kWarpsPerBlock * kWarpSize, stream);
}

}  // namespace talu::cuda
