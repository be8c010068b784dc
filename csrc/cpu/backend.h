// The CPU backend's entry points, one per instruction set, and the system headers that it needs.
// Those must be included before a wider instruction set is enabled.
#pragma once

#include <cstdlib>
#include <numeric>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/kernel_params.h"

namespace talu {
struct GroupParams;  // Its header has templates, which must be compiled for the instruction set.
}

namespace talu::cpu {

// Calls body(context, begin, end) on ranges that cover [0, count), on the caller's thread pool.
using ParallelFor = void (*)(int64_t count, int64_t grain,
                             void (*body)(const void* context, int64_t begin, int64_t end),
                             const void* context);

namespace baseline {
void run(const KernelParams& params, ParallelFor parallel_for);
void run_groups(const KernelParams& params, const GroupParams& groups, ParallelFor parallel_for);
}  // namespace baseline
namespace avx2 {
void run(const KernelParams& params, ParallelFor parallel_for);
void run_groups(const KernelParams& params, const GroupParams& groups, ParallelFor parallel_for);
}  // namespace avx2
namespace avx512 {
void run(const KernelParams& params, ParallelFor parallel_for);
void run_groups(const KernelParams& params, const GroupParams& groups, ParallelFor parallel_for);
}  // namespace avx512

}  // namespace talu::cpu
