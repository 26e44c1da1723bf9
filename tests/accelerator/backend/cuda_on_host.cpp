// Runs the very source of the CUDA kernels on the host: each thread of a block is a coroutine.
#include <ucontext.h>

#include <cstring>

#include "compare/cuda/arguments.h"
#include "compare/cuda/launcher.h"
#include "tests/accelerator/backend/runtime.h"

namespace {

using freebench::compare::cuda::kWarp;
constexpr unsigned kBlockThreads = 2 * kWarp;

struct Index {
  unsigned x = 0;
};

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names
Index threadIdx, blockIdx, gridDim, blockDim{kBlockThreads};
ucontext_t scheduler;
std::array<ucontext_t, kBlockThreads> threads;

struct Barrier {
  void wait(unsigned members) {
    const unsigned own = round;
    if (++arrived == members) std::tie(arrived, round) = std::pair(0U, round + 1);
    while (round == own) swapcontext(&threads.at(threadIdx.x), &scheduler);
  }
  unsigned arrived = 0;
  unsigned round = 0;
};

void __syncthreads() {
  static Barrier all;
  all.wait(kBlockThreads);
}

template <class T>
T __shfl_xor_sync(unsigned /*members*/, T value, int distance) {
  static std::array<Barrier, kBlockThreads / kWarp> warps;
  static std::array<std::array<T, kBlockThreads>, 2> values;
  Barrier& warp = warps.at(threadIdx.x / kWarp);
  auto& of_round = values.at(warp.round % 2);
  of_round.at(threadIdx.x) = value;
  warp.wait(kWarp);
  return of_round.at(threadIdx.x ^ distance);
}

template <class T>
void atomicAdd(T* to, T value) {
  *to += value;
}

void atomicMax(unsigned long long* to, unsigned long long value) { *to = std::max(*to, value); }

}  // namespace

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#include "compare/cuda/kernels.cu"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace {

namespace cuda = freebench::compare::cuda;

const cuda::Launch* running = nullptr;
std::array<bool, kBlockThreads> has_ended;

void run_thread() {
  const std::string_view kernel = running->kernel;
  if (kernel == "checksum") {
    cuda::checksum(*static_cast<const cuda::ChecksumArguments*>(running->arguments));
  } else {
    (kernel == "measure_float" ? cuda::measure_float : cuda::measure_double)(
        *static_cast<const cuda::PairArguments*>(running->arguments));
  }
  has_ended.at(threadIdx.x) = true;
}

[[gnu::noinline]] void start_thread(unsigned i) {
  static std::array<std::array<char, 1 << 16>, kBlockThreads> stacks;
  ucontext_t& thread = threads.at(i);
  getcontext(&thread);
  thread.uc_stack = {.ss_sp = stacks.at(i).data(), .ss_size = stacks.at(i).size()};
  thread.uc_link = &scheduler;
  makecontext(&thread, run_thread, 0);
}

void run_block() {
  for (unsigned i = 0; i < kBlockThreads; ++i) start_thread(i);
  for (has_ended = {}; std::ranges::count(has_ended, false) > 0;) {
    for (threadIdx.x = 0; threadIdx.x < kBlockThreads; ++threadIdx.x) {
      if (!has_ended.at(threadIdx.x)) swapcontext(&scheduler, &threads.at(threadIdx.x));
    }
  }
}

void launch_on_host(const cuda::Launch& launch) {
  const at::Tensor& written = launch.tensors.back();
  TORCH_CHECK_NOT_IMPLEMENTED(written.device().index() >= simulated::kWithFusedKernel,
                              "this device has no fused kernel");
  const std::scoped_lock lock(simulated::runtime().mutex);
  simulated::launch({launch.tensors.data(), launch.tensors.size() - 1}, {written});
  running = &launch;
  gridDim.x = launch.warps > 2 ? 2 : 1;
  const unsigned last = written.device().index() == simulated::kWithBrokenKernel ? 1 : gridDim.x;
  for (blockIdx.x = 0; blockIdx.x < last; ++blockIdx.x) run_block();
}

const bool kHasLauncher = (cuda::set_launcher(simulated::kType, launch_on_host), true);

}  // namespace
