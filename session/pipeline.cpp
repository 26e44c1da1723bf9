#include "session/pipeline.h"

#include "common/patterns.h"
#include "compare/device/fused_sums.h"
#include "config/registered.h"
#include "grad/vjp.h"
#include "handlers/check.h"
#include "intercept/capture.h"
#include "intercept/operator_cache.h"
#include "intercept/side_effects.h"
#include "intercept/subclasses.h"
#include "session/call_frame.h"

namespace freebench {

void Pipeline::judge(Trial& trial, std::shared_ptr<Outcome> outcome) {
  handlers::measure(trial, handler_->needs_ratio(),
                    type_.traits.learns_ratio ? nullptr : context_->queue.readout());
  compare::Lazy<Measurement> measured = handler_->handle(trial);
  if (type_.then != nullptr) type_.then(trial);
  if (!type_.traits.runs_again) return;
  ReportBuilder& report = context_->report;
  context_->queue.then(*trial.label.op,
                       [&report, outcome = std::move(outcome), measured = std::move(measured),
                        label = trial.label, is_substituted = trial.was_substituted] {
                         attempt(outcome ? static_cast<SkipCounter&>(*outcome) : report, *label.op, [&] {
                           Measurement result = *measured;
                           result.is_substituted = is_substituted;
                           outcome ? outcome->checked(result) : report.checked(label, result);
                         });
                       });
}

Pipeline::Pipeline(std::shared_ptr<SessionContext> context)
    : context_(std::move(context)),
      type_(handlers::handler_types().at(context_->options.handler)),
      carries_errors_(type_.traits.runs_again &&
                      registered::layer(split_layers(context_->options.perturb).front()).carries_errors),
      keeps_twins_(carries_errors_ && type_.traits.substitutes),
      selector_(*context_, context_->scheduler),
      runner_(perturb::make_runner(
          {context_->options, type_.traits, *context_->host, context_->queue, context_->report})),
      handler_(type_.make(*context_, *runner_)),
      grad_check_(context_->options),
      saver_(context_->report, context_->options.save_on_host,
             [this](grad::SavedCall& call, auto cotangents) { check_vjp(call, cotangents); }),
      collectives_(context_->report, [this](const intercept::Transfer& transfer) {
        auto on_arrival =
            handler_->transfers(transfer, [&] { return selector_.select_collective(*transfer.op); });
        runner_->transfers(transfer);
        return on_arrival;
      }) {}

Interest Pipeline::interest_in(const Operator& op) {
  const bool is_selected = context_->step_is_selected;
  if (is_selected && collectives_.need(op)) return Interest::kCall;
  // Until a call is selected there are no twins or saved inputs to look after, and no backward takes its
  // name.
  const bool holds_tensors =
      keeps_twins_ || (selector_.has_selected() && (carries_errors_ || context_->checks(Stage::kBackward)));
  std::optional<Skip> skip;
  if (!is_selected && !holds_tensors) {
    skip = context_->scheduler.skip();
  } else if (!type_.traits.runs_again) {
    skip = handler_->ignores(op);
  } else if (op.skip == Skip::kCollective) {
    if (is_selected) return Interest::kCall;
  } else if (!op.writes || !holds_tensors) {
    // Only the program's own, since most kernels take their results' memory so.
    if (carries_errors_ && is_selected && op.skip == Skip::kFactory) return Interest::kCall;
    skip = runner_->ignores(op);
    if (!skip && !holds_tensors) skip = selector_.excludes(op);
  }
  if (!skip) {
    if (carries_errors_ && has_passed_unnamed_.exchange(false)) context_->locator.disown_nodes();
    return Interest::kCall;
  }
  context_->report.skipped(*skip);
  if (carries_errors_ && (holds_tensors || (is_selected && !selector_.excludes(op)))) return Interest::kNodes;
  has_passed_unnamed_.store(true, std::memory_order_relaxed);
  return Interest::kNone;
}

/// Views make nodes too, and their backward may sum.
void Pipeline::made_nodes(const Operator& op) noexcept {
  Outcome unused;
  attempt(unused, *op.name, [&] {
    Label label = context_->locator.label(op);
    context_->locator.name(label, op);
    if (label.stage == Stage::kForward) context_->locator.claim_nodes(label, op);
  });
}

void Pipeline::on_call(Call& call) {
  if (intercept::is_captured(call)) {
    context_->report.skipped(Skip::kCaptured);
    return call.proceed();
  }
  // Unless errors are carried through them, the calls within a tensor subclass count as the program's own.
  if (!carries_errors_ && call.op().skip != Skip::kCollective &&
      intercept::Subclasses::pass_on(call, *this, *context_->host, context_->report))
    return;
  CallFrame(*this, call.op()).run(call);
  interrupt::throw_kept();
}

intercept::OpaqueMode Pipeline::opaque_mode() {
  using intercept::OpaqueMode;
  if (!type_.traits.runs_again) return OpaqueMode::kNothing;
  const bool is_checked = checks_opaque_code();
  if (is_checked && !intercept::is_capturing())
    return carries_errors_ ? OpaqueMode::kRehearsed : OpaqueMode::kWhole;
  context_->report.skipped(is_checked ? Skip::kCaptured : context_->scheduler.skip());
  return OpaqueMode::kNothing;
}

void Pipeline::forget_values(std::span<const at::Tensor> tensors) {
  attempt(context_->report, "a compiled region", [&] { runner_->forget(tensors); });
}

std::shared_ptr<intercept::BackwardCheck> Pipeline::check_backward(
    const intercept::BackwardCheck::Function& function) {
  if (!carries_errors_ || !context_->step_is_selected || !context_->checks(Stage::kBackward) ||
      intercept::is_capturing())
    return nullptr;
  std::shared_ptr<intercept::BackwardCheck> check;
  attempt(context_->report, function.name, [&] {
    const Operator& op = intercept::opaque_operator(function.name, intercept::OpaqueCall::Sort::kRegion);
    if (const std::optional<Label> label = selector_.select_backward(op, function.backward))
      check = handler_->check_backward(*label, op, function, CallFrame::is_within_custom_call);
  });
  return check;
}

void Pipeline::check_vjp(grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  Trial trial{.label = call.label,
              .op = &call.replay.op(),
              .replay = &call.replay,
              .cotangents = cotangents,
              .precision = call.precision,
              .rerun = grad::rerun_vjp};
  carries_errors_ ? judge(trial) : runner_->run(trial, [&] { judge(trial); });
  context_->report.called(call.label);
}

void Pipeline::backward_begins(const at::Tensor& loss) {
  attempt(context_->report, "the loss", [&] {
    if (!context_->scheduler.backward_begins(loss)) return;
    if (const std::scoped_lock lock(mutex_); on_late_check_) on_late_check_();
  });
}

void Pipeline::on_late_check(std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  on_late_check_ = std::move(callback);
}

void Pipeline::begin_step(std::int64_t step, bool is_selected, bool is_on_rank) {
  runner_->exclusively([&] {
    context_->scheduler.begin_step(is_selected, is_on_rank);
    context_->locator.begin_step(step);
    selector_.begin_step();
  });
}

void Pipeline::end_step() {
  if (!needs_step() || intercept::is_capturing()) return;
  const intercept::InternalOpsGuard internal;
  saver_.end_step();
  grad_check_.end_step();
  collectives_.end_step();
  runner_->exclusively([&] { runner_->end_step([&] { handler_->end_step(); }); });
  for (const std::string& failure : compare::fused_kernel_failures())
    context_->report.warn("the fused measuring kernel is not used, since " + failure +
                          ". Checking is slower, and as exact");
}

void Pipeline::flush() {
  const intercept::InternalOpsGuard internal;
  collectives_.poll();
  handler_->flush();
}

}  // namespace freebench
