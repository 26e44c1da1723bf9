// The measuring kernels against torch.dot. Each ratio comes from one run.
#include <ATen/Parallel.h>
#include <ATen/ops/randn.h>
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>

#include "compare/measures.h"
#include "compare/precision.h"
#include "compare/statistics.h"

namespace freebench {
namespace {

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  benchmark::DoNotOptimize(work());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

enum class Kernel : std::uint8_t { kDistance, kWithRatio, kSummary };

/// `of_dot` is the kernel's bytes per second over those of torch.dot on 32M float32 pairs, timed in turn.
void against_dot(benchmark::State& state, Kernel kernel, at::ScalarType first, at::ScalarType second) {
  at::set_num_threads(static_cast<int>(state.range(0)));
  static const at::Tensor x = at::randn({32 << 20});
  static const at::Tensor y = x.mul(1.0001);
  const at::Tensor actual = x.to(first, /*non_blocking=*/false, /*copy=*/true);
  const at::Tensor reference = y.to(second, /*non_blocking=*/false, /*copy=*/true);
  const auto work = [&] {
    if (kernel == Kernel::kSummary) return compare::summary(actual)->norm;
    return compare::measure(actual, reference, {.ratio_floor = kernel == Kernel::kWithRatio ? 1e-4 : 0})
        ->distance.error;
  };
  const std::size_t bytes = actual.nbytes() + (kernel == Kernel::kSummary ? 0 : reference.nbytes());
  std::vector<double> ratios;
  for ([[maybe_unused]] const auto iteration : state) {
    const double dot = seconds([&] { return x.dot(y); });
    const double ours = seconds(work);
    state.SetIterationTime(ours);
    ratios.push_back(dot / ours * static_cast<double>(bytes) / static_cast<double>(2 * x.nbytes()));
  }
  std::ranges::sort(ratios);
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(bytes));
  state.counters["of_dot"] = ratios[ratios.size() / 2];
}

/// The time per element must not grow with the tensors, once they are out of cache.
void by_size(benchmark::State& state) {
  at::set_num_threads(1);
  const at::Tensor x = at::randn({state.range(0)});
  const at::Tensor y = x.to(at::kDouble);
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(compare::distance(x, y));
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

void add(const std::string& name, Kernel kernel, at::ScalarType first, at::ScalarType second) {
  benchmark::RegisterBenchmark(name.c_str(), against_dot, kernel, first, second)
      ->ArgName("threads")
      ->Arg(1)
      ->Arg(2)
      ->UseManualTime()
      ->Iterations(31)
      ->Unit(benchmark::kMillisecond);
}

/// Every pair of a dtype with itself or with one that a second run may widen it to.
[[maybe_unused]] const bool kRegistered = [] {
  const auto name_of = [](at::ScalarType dtype) {
    return '/' + std::string(compare::precision_of(dtype).name);
  };
  for (const at::ScalarType first : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    add("summary" + name_of(first), Kernel::kSummary, first, first);
    for (const at::ScalarType second : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
      if (second != first && c10::elementSize(second) <= c10::elementSize(first)) continue;
      add("distance" + name_of(first) + name_of(second), Kernel::kDistance, first, second);
      if (second == first || second == at::kFloat)
        add("with_ratio" + name_of(first) + name_of(second), Kernel::kWithRatio, first, second);
    }
  }
  return true;
}();

BENCHMARK(by_size)->Arg(8'000'000)->Arg(80'000'000)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace freebench
