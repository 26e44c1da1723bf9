// The cost of one small call.
#include <ATen/ops/randn.h>
#include <benchmark/benchmark.h>
#include <freebench/session.h>

#include <filesystem>

namespace freebench {
namespace {

/// One addition of 16 elements: plain, passed through, or checked.
void small_call(benchmark::State& state, const char* perturb, const char* ops) {
  const at::Tensor x = at::randn({16});
  const std::filesystem::path out = std::filesystem::temp_directory_path() / "freebench-bench";
  std::optional<Session> session;
  if (perturb != nullptr)
    session.emplace(Options{.perturb = perturb, .ops = {ops}, .out = out, .quiet = true});
  x.neg();
  std::int64_t calls = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    benchmark::DoNotOptimize(x.add(x));
    if (session && ++calls % 10'000 == 0) session->step();
  }
  session.reset();
  std::filesystem::remove_all(out);
}

BENCHMARK_CAPTURE(small_call, plain, nullptr, "*");
BENCHMARK_CAPTURE(small_call, filtered, "no_change", "neg");
BENCHMARK_CAPTURE(small_call, no_change, "no_change", "*");
BENCHMARK_CAPTURE(small_call, shadow, "shadow", "*");

}  // namespace
}  // namespace freebench
