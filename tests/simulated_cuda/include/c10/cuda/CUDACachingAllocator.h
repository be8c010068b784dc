// Replaces torch's header with host memory.
#pragma once

#include <cstring>
#include <memory>

namespace c10 {

using DataPtr = std::unique_ptr<char[]>;

namespace cuda::CUDACachingAllocator {

struct Allocator {
  // All ones is NaN, in case a kernel reads what it has not written.
  DataPtr allocate(size_t bytes) const {
    DataPtr memory(new char[bytes]);
    std::memset(memory.get(), -1, bytes);
    return memory;
  }
};

inline const Allocator* get() {
  static const Allocator allocator;
  return &allocator;
}

}  // namespace cuda::CUDACachingAllocator
}  // namespace c10
