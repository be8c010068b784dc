#include "core/answer.h"

__global__ void write_answer(int* out) { *out = kAnswer; }

void launch(int* out) { write_answer<<<1, 1>>>(out); }
