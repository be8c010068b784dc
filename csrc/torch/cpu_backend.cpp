#include "torch/cpu_backend.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/backend.h"

namespace talu::binding {
namespace {

struct InstructionSet {
  const char* name;
  void (*run)(const KernelParams&, cpu::ParallelFor);
  void (*run_groups)(const KernelParams&, const GroupParams&, cpu::ParallelFor);
};

InstructionSet select_instruction_set() {
  [[maybe_unused]] const std::string capability = at::get_cpu_capability();
#ifdef TALU_WITH_AVX512
  if (capability == "AVX512") return {"avx512", cpu::avx512::run, cpu::avx512::run_groups};
#endif
#ifdef TALU_WITH_AVX2
  if (capability == "AVX512" || capability == "AVX2")
    return {"avx2", cpu::avx2::run, cpu::avx2::run_groups};
#endif
#ifdef TALU_WITH_BASELINE
  return {"baseline", cpu::baseline::run, cpu::baseline::run_groups};
#else
  TORCH_CHECK(false, "talu_cuda was not built for this processor (", capability, ")");
#endif
}

const InstructionSet& get_instruction_set() {
  static const InstructionSet instruction_set = select_instruction_set();
  return instruction_set;
}

void run_parallel(int64_t count, int64_t grain, void (*body)(const void*, int64_t, int64_t),
                  const void* context) {
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { body(context, begin, end); });
}

void run_kernels(const KernelParams& params, int) {
  get_instruction_set().run(params, run_parallel);
}

void run_groups(const KernelParams& params, const GroupParams& groups, int) {
  get_instruction_set().run_groups(params, groups, run_parallel);
}

}  // namespace

const char* get_instruction_set_name() { return get_instruction_set().name; }

// The CPU is compute-bound, so it finds each argmax only once.
const Backend kCpuBackend = {
    .recomputes_argmax = false, .run = run_kernels, .run_groups = run_groups};

// A large tensor is newly mapped, and its 4 KiB page faults take longer than the kernel. The advice
// covers only this tensor, and a system without transparent huge pages ignores it.
void advise_huge_pages([[maybe_unused]] const at::TensorBase& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!output.is_cpu() || output.nbytes() < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(output.const_data_ptr());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (start + output.nbytes()) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace talu::binding
