// Replaces torch's header. The shim has one scheduler, so host threads launch one at a time.
#pragma once

#include <mutex>

namespace c10::cuda {

class CUDAGuard {
 public:
  explicit CUDAGuard(int) {}

 private:
  static inline std::recursive_mutex mutex_;
  const std::lock_guard<std::recursive_mutex> lock_{mutex_};
};

}  // namespace c10::cuda
