// Replaces torch's header. The shim runs each launch to its end, so it needs no stream.
#pragma once

struct CUstream_st;

namespace c10::cuda {

struct CUDAStream {
  CUstream_st* stream() const { return nullptr; }
};

inline CUDAStream getCurrentCUDAStream(int) { return {}; }

}  // namespace c10::cuda
