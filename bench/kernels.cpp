// The measuring kernels against torch.dot, and the cost of one small call. Each ratio comes from one run.
#include <ATen/Parallel.h>
#include <ATen/ops/randn.h>
#include <benchmark/benchmark.h>
#include <freebench/session.h>

#include <chrono>
#include <filesystem>

#include "compare/measures.h"

namespace freebench {
namespace {

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  benchmark::DoNotOptimize(work());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// `of_dot` is the kernel's bytes per second over those of torch.dot on as many float32 pairs, timed in turn.
template <class Measure>
void against_dot(benchmark::State& state, at::ScalarType first, at::ScalarType second, Measure measure) {
  at::set_num_threads(static_cast<int>(state.range(0)));
  const at::Tensor x = at::randn({32 << 20});
  const at::Tensor y = x.mul(1.0001);
  const at::Tensor actual = x.to(first);
  const at::Tensor reference = y.to(second);
  double ours = 0;
  double dots = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    dots += seconds([&] { return x.dot(y); });
    const double elapsed = seconds([&] { return measure(actual, reference); });
    state.SetIterationTime(elapsed);
    ours += elapsed;
  }
  const std::size_t bytes = actual.nbytes() + reference.nbytes();
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(bytes));
  state.counters["of_dot"] = dots / ours * static_cast<double>(bytes) / static_cast<double>(2 * x.nbytes());
}

void ratio(benchmark::State& state, at::ScalarType first, at::ScalarType second) {
  against_dot(state, first, second, [](const auto& a, const auto& r) { return compare::ratio(a, r, 1e-4); });
}

void distance(benchmark::State& state, at::ScalarType first, at::ScalarType second) {
  against_dot(state, first, second, [](const auto& a, const auto& r) { return compare::distance(a, r); });
}

void by_threads(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgName("threads")->Arg(1)->Arg(2)->UseManualTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(ratio, float32_float32, at::kFloat, at::kFloat)->Apply(by_threads);
BENCHMARK_CAPTURE(ratio, bfloat16_float32, at::kBFloat16, at::kFloat)->Apply(by_threads);
BENCHMARK_CAPTURE(distance, float32_float64, at::kFloat, at::kDouble)->Apply(by_threads);
BENCHMARK_CAPTURE(distance, bfloat16_float64, at::kBFloat16, at::kDouble)->Apply(by_threads);

/// One addition of 16 elements: plain, passed through, or checked.
void small_call(benchmark::State& state, const char* perturb, const char* ops) {
  const at::Tensor x = at::randn({16});
  const std::filesystem::path out = std::filesystem::temp_directory_path() / "freebench-bench";
  std::optional<Session> session;
  if (perturb != nullptr)
    session.emplace(Options{.perturb = perturb, .ops = {ops}, .out = out, .quiet = true});
  x.neg();
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(x.add(x));
  session.reset();
  std::filesystem::remove_all(out);
}

BENCHMARK_CAPTURE(small_call, plain, nullptr, "*");
BENCHMARK_CAPTURE(small_call, filtered, "no_change", "neg");
BENCHMARK_CAPTURE(small_call, no_change, "no_change", "*");

}  // namespace
}  // namespace freebench
