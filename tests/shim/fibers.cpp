// Replaces csrc/cuda/runtime.cu: runs a launch on the host, each thread as a fiber. It checks
// indexing, tails and reductions, and says nothing of speed or of the memory model.
//
//   TALU_SHIM_SEED             seeds the order of the blocks, and of the fibers between barriers
//   TALU_SHIM_OMITTED_BARRIER  a call site, as path:line, whose barrier does not wait
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda/platform.cuh"
#include "cuda/runtime.h"
#include "launch_hook.h"

namespace talu::cuda {
namespace {

constexpr size_t kStackBytes = 64 << 10;

void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", message);
  std::abort();
}

struct Fiber;
using Barrier = std::vector<Fiber*>;

struct Warp {
  Barrier barrier;
  double values[2][kWarpSize];  // Used in turn, so that one barrier per shuffle is enough.
};

struct ThreadBlock {
  unsigned index;
  std::vector<char> shared;
  std::vector<Warp> warps;
  Barrier barrier;
};

// For __builtin_setjmp, which makes no system call, unlike swapcontext.
using Context = void* [5];

// A fiber is started once, and then runs one thread after another.
struct Fiber {
  Fiber();

  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Context context;
  ThreadBlock* block;
  unsigned index, shuffles;
};

struct Grid {
  std::function<void()> run_thread;
  unsigned blocks, threads;
  unsigned blocks_per_group = 1;
  int smem_bytes = 0;
};

// The blocks that run together: one, or the grid.
struct Group : Grid {
  unsigned unfinished = threads * blocks_per_group;
  Barrier barrier;
  std::vector<Fiber*> ready;
};

Group* group;
Fiber* current;
Context scheduler;

// Not instrumented, since the sanitizer would take a jump for the unwinding of one stack.
[[gnu::noinline, gnu::no_sanitize_address]] void resume(Context context) {
  __builtin_longjmp(context, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_context(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) resume(to);
}

[[gnu::noinline, gnu::no_sanitize_address]] void start_context(Context from, ucontext_t* to) {
  if (__builtin_setjmp(from) == 0) setcontext(to);
}

void run_threads() {
  while (true) {
    switch_context(current->context, scheduler);
    group->run_thread();
    --group->unfinished;
  }
}

Fiber::Fiber() {
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {stack.get(), 0, kStackBytes};
  entry.uc_link = nullptr;
  makecontext(&entry, run_threads, 0);
  current = this;
  start_context(scheduler, &entry);
}

template <class T>
void shuffle_order(std::vector<T>& items) {
  static const char* seed = std::getenv("TALU_SHIM_SEED");
  static std::minstd_rand generator(seed ? std::stoul(seed) : 1);
  for (size_t count = items.size(); count > 1; --count) {
    std::swap(items[count - 1], items[generator() % count]);
  }
}

bool is_omitted(std::source_location call_site) {
  static const char* omitted = std::getenv("TALU_SHIM_OMITTED_BARRIER");
  return omitted &&
         (call_site.file_name() + (":" + std::to_string(call_site.line()))).ends_with(omitted);
}

void arrive(Barrier& barrier, size_t expected) {
  barrier.push_back(current);
  if (barrier.size() == expected) {
    shuffle_order(barrier);
    group->ready.insert(group->ready.end(), barrier.begin(), barrier.end());
    barrier.clear();
  }
  switch_context(current->context, scheduler);
}

// The fibers that became ready last run first, in random order. Some warps then get far ahead of
// the others, which exposes a missing barrier.
void run_group(Group& running, unsigned first_block) {
  static std::deque<Fiber> fibers;
  group = &running;
  std::deque<ThreadBlock> blocks;
  for (unsigned b = 0; b < group->blocks_per_group; ++b) {
    // All ones is NaN, in case a kernel reads what it has not written.
    blocks.push_back({first_block + b,
                      std::vector<char>(group->smem_bytes, -1),
                      std::vector<Warp>(group->threads / kWarpSize),
                      {}});
    for (unsigned t = 0; t < group->threads; ++t) {
      if (group->ready.size() == fibers.size()) fibers.emplace_back();
      Fiber& fiber = fibers[group->ready.size()];
      fiber.block = &blocks.back();
      fiber.index = t;
      fiber.shuffles = 0;
      group->ready.push_back(&fiber);
    }
  }
  shuffle_order(group->ready);
  while (!group->ready.empty()) {
    current = group->ready.back();
    group->ready.pop_back();
    switch_context(scheduler, current->context);
  }
  require(group->unfinished == 0, "threads wait at a barrier that others never reach");
}

void run_grid(const Grid& grid) {
  require(grid.blocks > 0 && grid.threads % kWarpSize == 0, "bad grid");
  std::vector<unsigned> group_indices(grid.blocks / grid.blocks_per_group);
  std::iota(group_indices.begin(), group_indices.end(), 0);
  shuffle_order(group_indices);
  for (const unsigned index : group_indices) {
    Group running{grid};
    run_group(running, index * grid.blocks_per_group);
  }
}

}  // namespace

unsigned thread_index() { return current->index; }
unsigned thread_count() { return group->threads; }
unsigned block_index() { return current->block->index; }
unsigned block_count() { return group->blocks; }
char* shared_memory() { return current->block->shared.data(); }

void sync_block(std::source_location call_site) {
  if (!is_omitted(call_site)) arrive(current->block->barrier, group->threads);
}

void sync_grid(std::source_location call_site) {
  if (!is_omitted(call_site)) arrive(group->barrier, group->threads * group->blocks_per_group);
}

double exchange_in_warp(double value, int distance) {
  Warp& warp = current->block->warps[current->index / kWarpSize];
  double* values = warp.values[current->shuffles++ % 2];
  values[current->index % kWarpSize] = value;
  arrive(warp.barrier, kWarpSize);
  return values[current->index % kWarpSize ^ distance];
}

void check_alignment(const void* address, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "misaligned vector");
}

bool launch_kernel(const KernelInfo& kernel, const KernelParams& params, const LaunchParams& launch,
                   int threads, const DeviceProperties& device, CUstream_st*) {
  if (launch_hook) return launch_hook(kernel, launch, threads), true;
  require(threads <= device.threads_per_block, "too many threads");
  require(launch.smem_bytes <= device.smem_per_block, "too much shared memory");
  const auto function = reinterpret_cast<void (*)(KernelParams, LaunchParams)>(kernel.function);
  Grid grid{[&] { function(params, launch); }, launch.count_blocks(), unsigned(threads)};
  grid.smem_bytes = launch.smem_bytes;
  if (launch.strategy == ReductionStrategy::kGrid) {
    if (rejects_cooperative_launches) return false;
    ++cooperative_launch_count;
    grid.blocks_per_group = grid.blocks;
    require(device.supports_cooperative_launch, "no cooperative launch on this device");
  }
  run_grid(grid);
  return true;
}

void launch_kernel(void (*kernel)(GroupParams), const GroupParams& params, unsigned blocks,
                   int threads, CUstream_st*) {
  run_grid({[&] { kernel(params); }, blocks, unsigned(threads)});
}

}  // namespace talu::cuda

// The sanitizer's fake stack is slow, and knows nothing of fibers.
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0"; }
