// For ThreadSanitizer: several threads train, end steps and read the report under one budget.
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <freebench/session.h>

#include <thread>

namespace {

/// Some losses are infinite, which makes the budget check a step after all.
void train(freebench::Session& session) {
  for (int step = 0; step < 300; ++step) {
    const at::Tensor weight = at::ones({16}, at::kHalf).requires_grad_();
    weight.mul(at::full({16}, step % 7 == 3 ? 300 : 2, at::kHalf)).square().sum().backward();
    if (step % 2 == 0) session.optimizer_stepped();
    if (step % 50 == 0) session.set_step(session.report().steps);
  }
}

}  // namespace

int main(int /*count*/, char** arguments) {  // NOLINT(bugprone-exception-escape): that fails the test
  freebench::Session session({.out = arguments[1], .quiet = true, .budget = {0.5}});
  {
    const auto join_and_train = [&] {
      freebench::watch_this_thread();
      train(session);
    };
    const std::jthread first(join_and_train);
    const std::jthread second(join_and_train);
    train(session);
  }
  const freebench::Report report = session.finish();
  return report.sampling.full_steps > 1 && !report.findings.empty() && report.coverage.failed.empty() ? 0 : 1;
}
