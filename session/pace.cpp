#include "session/pace.h"

#include <cmath>

#include "intercept/capture.h"
#include "intercept/hook.h"
#include "intercept/tensors.h"

namespace freebench {

Pace::Pace(double budget, Ledger& ledger, Agenda& agenda) : ledger_(ledger), agenda_(agenda) {
  if (budget == 0) return;
  budget_.emplace(budget);
  intercept::watch_losses();
}

Depth Pace::begin_step(bool is_selected) {
  is_selected_ = is_selected;
  depth_ = is_selected ? Depth::kFull : Depth::kNone;
  if (is_selected && budget_) depth_ = budget_->next(is_urgent_ || must_explain_, has_suspects_);
  if (budget_ && depth_ == Depth::kFull && !stopwatch_) stopwatch_.emplace();
  agenda_.defer(has_checked_ && !must_explain_);
  ledger_.set_partial(depth_ == Depth::kSuspects);
  return depth_;
}

void Pace::end_step() {
  if (depth_ != Depth::kNone) {
    const bool has_new_site = std::exchange(site_changes_, ledger_.site_changes()) != ledger_.site_changes();
    const bool has_new_finding =
        std::exchange(finding_changes_, ledger_.finding_changes()) != ledger_.finding_changes();
    must_explain_ = agenda_.defers() && has_new_finding;
    is_urgent_ = depth_ == Depth::kSuspects && has_new_site;
    has_checked_ = true;
    has_suspects_ = budget_ && !ledger_.suspects().empty();
  }
  if (!budget_) return;
  Budget& budget = *budget_;
  is_urgent_ = loss_has_turned() || is_urgent_;
  const auto now = paused_at_.value_or(std::chrono::steady_clock::now());
  const std::chrono::duration<double> elapsed = now - std::exchange(start_, now);
  if (is_selected_) budget.ended(depth_, elapsed.count(), stopwatch_ ? stopwatch_->seconds() : 0);
  stopwatch_.reset();
}

void Pace::pause() { paused_at_ = paused_at_.value_or(std::chrono::steady_clock::now()); }

void Pace::resume() {
  if (const auto since = std::exchange(paused_at_, std::nullopt))
    start_ += std::chrono::steady_clock::now() - *since;
}

bool Pace::loss_has_turned() {
  const std::scoped_lock lock(mutex_);
  if (!loss_.defined()) return false;
  const intercept::Aside aside;
  const bool is_finite = std::isfinite(std::exchange(loss_, at::Tensor()).item<double>());
  return std::exchange(was_finite_, is_finite) && !is_finite;
}

bool Pace::backward_begins(const at::Tensor& loss) {
  if (!budget_ || intercept::obstacle(loss) || intercept::is_capturing(loss.device())) return false;
  const bool has_turned = loss_has_turned();
  const std::scoped_lock lock(mutex_);
  loss_ = loss.tensor_data();
  if (!has_turned || !is_selected_) return false;
  depth_ = Depth::kFull;
  ledger_.set_partial(false);
  return true;
}

}  // namespace freebench
