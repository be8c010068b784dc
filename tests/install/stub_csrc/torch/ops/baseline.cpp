// In a subdirectory, and with the base name of cpu/baseline.cpp: both must be linked.
#include "core/answer.h"

int get_answer() { return kAnswer; }
