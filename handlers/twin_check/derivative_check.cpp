#include "handlers/twin_check/derivative_check.h"

#include <c10/core/GradMode.h>

#include "common/patterns.h"
#include "compare/device/traits.h"
#include "grad/finite_difference.h"
#include "rules/probes.h"

namespace freebench::handlers {

DerivativeCheck::DerivativeCheck(Context& context, Handler& handler)
    : saver(context.report, context.options.save_on_host, std::bind_front(&DerivativeCheck::judge, this)),
      context_(context),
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

void DerivativeCheck::judge(const grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  const double error = grad::gradient_error(call.replay, cotangents);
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
  const std::scoped_lock lock(mutex_);
  sampler_.end_step();
}

}  // namespace freebench::handlers
