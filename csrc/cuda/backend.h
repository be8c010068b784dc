// The CUDA backend's entry points: find the kernel, choose its launch configuration, launch it.
#pragma once

#include <optional>
#include <span>

#include "core/group_norm.h"
#include "core/kernel_params.h"

struct CUstream_st;

namespace talu::cuda {

inline constexpr int kWarpSize = 32, kMaxThreadsPerBlock = 512, kVectorBytes = 16;

// The capabilities of a device, and of the code that was built for it.
struct DeviceProperties {
  int multiprocessors;
  int threads_per_block;
  int smem_per_block, smem_per_multiprocessor;  // In bytes.
  bool supports_cooperative_launch;
  bool supports_pdl;  // Programmatic dependent launch.
};

// Planar (NCHW): a thread has one channel. Interleaved (NHWC, or short NCHW planes): a thread has
// a column of vectors, and a channel for each of the vector's elements. Paired (NCHW pooling):
// planar, and one load takes the vectors of both columns of the windows.
enum class Traversal { kPlanar, kInterleaved, kPaired };

// Whether `operand` is in the second column of a pooling window.
TALU_INLINE constexpr bool is_right_in_window(int operand) {
  return contains(0b1010u << kInput | 0b1010u << kGradInput, operand);
}

// One compiled kernel, and what its launch configuration depends on.
struct KernelInfo {
  const void* function;
  Traversal traversal;
  int vec_size;  // Elements per vectorized load.
  int element_bytes, scalar_bytes;
  int num_constants, num_sums;
  int unroll;               // Iterations that a thread loads before it computes.
  int resident_threads;     // Per multiprocessor, as limited by registers.
  int num_reused_operands;  // Those that the first pass has in registers and the second reads.
  bool has_apply_pass;
  bool has_32_bit_offsets;  // Counted in vectors.
};

// An op's kernels for one dtype, the fastest first. The last one takes any operands.
using KernelVariants = std::span<const KernelInfo>;

// How the blocks that share a channel combine their sums.
enum class ReductionStrategy { kBlock, kGrid, kTwoKernel };

// A tile is a set of whole channels, `threads_per_tile` threads wide. `splits` blocks share it.
struct LaunchConfig {
  int threads_per_tile, threads, splits;
  ReductionStrategy strategy;
  int cached_iterations;  // A thread's iterations that stay in shared memory between the passes.
};

const DeviceProperties& get_device_properties(int device_index);
KernelInfo find_kernel(const KernelParams& params, const DeviceProperties& device);
LaunchConfig choose_launch_config(const KernelParams& params, const KernelInfo& kernel,
                                  const DeviceProperties& device);
size_t count_workspace_bytes(const KernelParams& params, const KernelInfo& kernel,
                             const LaunchConfig& config);
void run(const KernelParams& params, const KernelInfo& kernel, const LaunchConfig& config,
         const DeviceProperties& device, void* workspace, CUstream_st* stream);
void merge_groups(const GroupParams& params, CUstream_st* stream);

// Empty if `op` is in the other shard: see instances.cuh.
template <class T, int shard>
std::optional<KernelVariants> find_kernel_variants(OpKind op);

}  // namespace talu::cuda
