#include "handlers/twin_check/derivative_check.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "common/patterns.h"
#include "compare/device/traits.h"
#include "grad/finite_difference.h"
#include "rules/probes.h"

namespace freebench::handlers {

DerivativeCheck::DerivativeCheck(Context& context, perturb::Shadow& shadow, Handler& handler)
    : saver(context.report, context.options.save_on_host, std::bind_front(&DerivativeCheck::judge, this)),
      context_(context),
      shadow_(shadow),
      handler_(handler),
      sampler_(context.options) {}

std::unique_ptr<intercept::Replay> DerivativeCheck::choose(const intercept::Call& call, const Label& label) {
  const Operator& op = call.op();
  if (!context_.handler.only_checks || !context_.checks(Stage::kBackward) || context_.queue.defers() ||
      label.stage != Stage::kForward || op.custom || op.is(Family::kSurrogateGradient) ||
      !c10::GradMode::is_enabled())
    return nullptr;
  if (const std::scoped_lock lock(mutex_); !sampler_.chooses(op, label)) return nullptr;
  auto replay = std::make_unique<intercept::Replay>(call);
  if (replay->skip_reason() || !replay->records_graph()) return nullptr;
  const intercept::InternalOpsGuard internal;
  if (compare::widest_dtype(replay->device()) != at::kDouble) return nullptr;
  replay->prepare(/*keep_operands=*/true);
  return replay;
}

void DerivativeCheck::save(const Label& label, const intercept::Replay& replay,
                           std::span<const at::Tensor> results, std::uint64_t first_node) {
  constexpr std::int64_t kBytesPerValue =
      8 * sizeof(double);  // centre, direction, both sides, and temporaries
  std::int64_t values = 0;
  std::int64_t bytes = 0;
  for (const intercept::Operand& each : replay.operands()) {
    values += each.tensor.numel();
    bytes += each.tensor.is_leaf() ? 0 : each.tensor.numel() * each.tensor.element_size();
  }
  for (const at::Tensor& each : results) values += each.defined() ? each.numel() : 0;
  bool fits = false;
  shadow_.exclusively([&] {
    const std::int64_t limit = shadow_.memory.limit(replay.device());
    fits = kBytesPerValue * values <= limit / 2 && saved_bytes_ + bytes <= limit / 16;
    if (fits) saved_bytes_ += bytes;
  });
  fits ? void(saver.save(label, replay, results, first_node)) : context_.report.skipped(Skip::kLargeForSlope);
}

void DerivativeCheck::judge(const grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  double error = 0;
  shadow_.exclusively([&] {
    const c10::InferenceMode with_autograd(false);
    const c10::NoGradGuard but_no_graph;
    error = grad::gradient_error(call.replay, cotangents);
  });
  const Precision& precision = *call.precision;
  if (auto verdict = rules::assess_gradient(error, precision,
                                            tolerance_for(context_.options.tolerance, *call.label.op))) {
    verdict->record = [&](const Label& label) {
      return context_.reproducers.record(label, call.replay, cotangents);
    };
    handler_.exclusively([&] { handler_.flag(call.label, call.replay.op(), precision, *verdict); });
  }
  context_.report.checked(call.label,
                          {.error = error, .dtype = precision.name, .roundoff = precision.roundoff});
  context_.report.called(call.label);
}

void DerivativeCheck::end_step() {
  saver.end_step();
  shadow_.exclusively([&] { saved_bytes_ = 0; });
  const std::scoped_lock lock(mutex_);
  sampler_.end_step();
}

}  // namespace freebench::handlers
