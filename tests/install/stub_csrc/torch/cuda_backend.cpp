#include <cuda_runtime_api.h>

void launch(int* out);

extern "C" [[gnu::visibility("default")]] const int talu_cuda_backend = TALU_DTYPE_MASK;

cudaError_t run(int* out) {
  launch(out);
  return cudaGetLastError();
}
