#include "session/slope_check.h"

#include <c10/core/GradMode.h>

#include "compare/tolerance.h"
#include "intercept/aside.h"
#include "perturb/plan.h"
#include "report/patterns.h"

namespace freebench {

SlopeCheck::SlopeCheck(Context& context, std::int64_t allowance, std::function<void(shadow::Cause)> report)
    : context_(context),
      report_(std::move(report)),
      saver_(context.ledger, context.options.save_on_host,
             [this](const auto& call, auto cotangents) { check(call, cotangents); }) {
  sampler_.allow(allowance);
}

void SlopeCheck::before_write(const intercept::Call& call) {
  if (!has_saved_) return;
  const intercept::Aside aside;
  saver_.before_write(call);
}

std::unique_ptr<intercept::Replay> SlopeCheck::begin(const intercept::Call& call, const Label& label) {
  const intercept::Operator& op = call.op();
  if (label.stage != Stage::kForward || !context_.checks(Stage::kBackward) || op.custom ||
      op.is(intercept::Family::kSurrogateGradient) || !c10::GradMode::is_enabled() ||
      context_.agenda.defers()) {
    return nullptr;
  }
  if (const std::scoped_lock lock(mutex_); !sampler_.chooses(op, label)) return nullptr;
  auto replay = std::make_unique<intercept::Replay>(call);
  if (replay->obstacle() || !replay->records_graph() || replay->device().is_mps()) return nullptr;
  const intercept::Aside aside;
  replay->prepare(/*keep_operands=*/true);
  return replay;
}

void SlopeCheck::end(const intercept::Call& call, Label label, intercept::Replay replay,
                     std::uint64_t first_node) {
  const intercept::Aside aside;
  const std::vector<at::Tensor> results = replay.finish(call);
  if (replay.obstacle()) return;
  label.stage = Stage::kBackward;
  const compare::Precision* precision = perturb::precision_of_call(replay, results);
  has_saved_ = true;
  saver_.save({.label = std::move(label), .replay = std::move(replay), .precision = precision}, results,
              first_node);
}

void SlopeCheck::end_step(std::int64_t allowance) {
  saver_.end_step();
  has_saved_ = false;
  const std::scoped_lock lock(mutex_);
  sampler_.allow(allowance);
}

void SlopeCheck::check(const grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  std::optional<double> error;
  try {
    error = shadow::slope_error(call, cotangents);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a step beyond the operator's domain
  }
  if (!error) throw Skipped{Skip::kNotSmooth};
  const double limit =
      tolerance_for(context_.options.tolerance, *call.label.op)
          .value_or(std::max(compare::default_tolerance(*call.precision), shadow::kLeastSlopeError));
  if (*error > limit) {
    const auto kernel = std::make_shared<const shadow::Kernel>(shadow::Kernel{.label = call.label,
                                                                              .op = &call.replay.op(),
                                                                              .outer = &call.replay.op(),
                                                                              .precision = call.precision});
    report_(
        {.kind = Kind::kInaccurateKernel,
         .origin = kernel,
         .grew = kernel,
         .error = *error,
         .evidence = "Even in float64, its gradient is off the slope of its result by " + brief(*error) + '.',
         .is_shared = true,
         .recording = context_.reproducers.record(call.label, call.replay, cotangents),
         .reached = {"gradient"},
         .effect = *error,
         .limit = limit});
  }
  context_.ledger.called(call.label);
  context_.ledger.checked(
      call.label, {.error = *error, .dtype = call.precision->name, .roundoff = call.precision->roundoff});
}

}  // namespace freebench
