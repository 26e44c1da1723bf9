#include "session/step_scheduler.h"

#include <cmath>

#include "common/lock.h"
#include "intercept/capture.h"
#include "intercept/tensors.h"

namespace freebench {

namespace {

bool asks_for_checks(const Options& options) {
  const Options plain;
  return options.handler != plain.handler || options.perturb != plain.perturb || options.budget.value > 0 ||
         !options.steps.empty() || !options.ops.empty() || !options.modules.empty() ||
         !options.lines.empty() || options.explain || options.trace;
}

}  // namespace

StepScheduler::StepScheduler(handlers::Context& context)
    : context_(context),
      always_scans_(context.options.catch_nan || context.options.stop_on_nan),
      only_scans_(always_scans_ && !asks_for_checks(context.options)) {
  if (context.options.budget.value > 0) budget_.emplace(context.options.budget.value);
  if (context.scans()) intercept::watch_losses();
}

void StepScheduler::set_depth(Depth depth) {
  depth_ = depth;
  context_.step_is_selected = depth != Depth::kNone;
  context_.report.set_partial(depth == Depth::kSuspects);
}

void StepScheduler::begin_step(bool is_selected, bool is_on_rank) {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  is_selected_ = is_selected = is_selected && is_on_rank && !only_scans_;
  const Depth chosen = is_selected ? Depth::kFull : Depth::kNone;
  set_depth(is_selected && budget_ ? budget_->next(is_urgent_ || must_explain_, has_suspects_) : chosen);
  // A checked step is scanned too, so that it does not take a NaN from before it for one of its own.
  scans_ = always_scans_ ? is_on_rank
                         : is_selected && budget_ && (depth_ != Depth::kNone || budget_->wants_scan());
  if (budget_ && depth_ == Depth::kFull && !stopwatch_) stopwatch_.emplace();
  context_.queue.defer(has_checked_ && !must_explain_ && !context_.wants_tape && !context_.options.trace &&
                       !context_.handler.learns_ratio);
}

void StepScheduler::end_step() {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  const ReportBuilder& report = context_.report;
  if (depth_ != Depth::kNone) {
    const bool has_new_site = std::exchange(site_changes_, report.site_changes()) != report.site_changes();
    const bool has_new_finding =
        std::exchange(finding_changes_, report.finding_changes()) != report.finding_changes();
    must_explain_ = context_.queue.defers() && has_new_finding;
    is_urgent_ = depth_ == Depth::kSuspects && has_new_site;
    has_checked_ = true;
    has_suspects_ = budget_ && !report.suspects().empty();
  }
  is_urgent_ = loss_has_turned() || is_urgent_;
  const auto now = paused_at_.value_or(std::chrono::steady_clock::now());
  const std::chrono::duration<double> elapsed = now - std::exchange(start_, now);
  if (budget_ && is_selected_)
    budget_->ended(depth_, elapsed.count(), stopwatch_ ? stopwatch_->seconds() : 0, scans_ && !always_scans_);
  stopwatch_.reset();
}

void StepScheduler::pause() {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  paused_at_ = paused_at_.value_or(std::chrono::steady_clock::now());
}

void StepScheduler::resume() {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  if (const auto since = std::exchange(paused_at_, std::nullopt))
    start_ += std::chrono::steady_clock::now() - *since;
}

bool StepScheduler::loss_has_turned() {
  bool has_turned = false;
  for (; !losses_.empty() && losses_.front().has_arrived(); losses_.pop_front()) {
    const intercept::InternalOpsGuard internal;
    const bool is_finite = std::isfinite(losses_.front().get().item<double>());
    has_turned |= std::exchange(was_finite_, is_finite) && !is_finite;
  }
  return has_turned;
}

void StepScheduler::backward_begins(const at::Tensor& loss) {
  if (!budget_ || intercept::skip_reason(loss) || intercept::is_capturing(loss.device())) return;
  auto lock = lock_unblocking_host(mutex_, *context_.host);
  const bool has_turned = loss_has_turned();
  {
    const intercept::InternalOpsGuard internal;
    losses_.emplace_back(loss.tensor_data());
  }
  if (!has_turned || !is_selected_) return;
  set_depth(Depth::kFull);
  scans_ = true;
  lock = std::unique_lock(late_mutex_);
  if (on_late_check_) on_late_check_();
}

void StepScheduler::on_late_check(std::function<void()> callback) {
  const std::scoped_lock lock(late_mutex_);
  on_late_check_ = std::move(callback);
}

Sampling StepScheduler::totals() const {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  return budget_ ? budget_->totals() : Sampling();
}

}  // namespace freebench
