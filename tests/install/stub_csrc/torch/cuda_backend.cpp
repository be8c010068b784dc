#include <cuda_runtime_api.h>

void launch(int* out);

cudaError_t run(int* out) {
  launch(out);
  return cudaGetLastError();
}
