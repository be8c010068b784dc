#pragma once

#include <functional>

#include "cuda/launch.h"

namespace talu::cuda {

// If set, the shim passes each launch to it and runs no kernel.
inline std::function<void(const KernelInfo&, const LaunchParams&, int threads)> launch_hook;

inline int cooperative_launch_count;
inline bool rejects_cooperative_launches;

}  // namespace talu::cuda
