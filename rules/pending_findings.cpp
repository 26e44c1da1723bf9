#include "rules/pending_findings.h"

#include <cmath>
#include <limits>
#include <utility>

#include "common/patterns.h"
#include "rules/exemptions.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

PathStep step_of(const char* role, const Kernel& kernel) {
  const Place& place = *kernel.label.place;
  return {.role = role,
          .api = kernel.label.api(),
          .module = place.module,
          .file = place.file,
          .line = place.line};
}

}  // namespace

std::shared_ptr<Cause> PendingFindings::add(Cause cause) {
  if (scaler_skips_ && std::isinf(cause.error)) cause.excuse = kScalerSkipped;
  if (has_received_ && cause.needs_non_finite_input && cause.excuse.empty()) {
    cause.excuse = kFromAnotherRank;
    reported_non_finite_ = true;
  }
  if (causes_.size() >=
      next_clearing_) {  // in a program that ends no step: a cause that nothing carries is over
    std::erase_if(causes_, [&](const std::shared_ptr<Cause>& each) {
      const bool is_over = each.use_count() == 1 && !each->reached.contains("gradient");
      if (is_over) enter(*each);
      return is_over;
    });
    next_clearing_ = (2 * causes_.size()) + 1024;
  }
  cause.peak = cause.error;
  return causes_.emplace_back(std::make_shared<Cause>(std::move(cause)));
}

void PendingFindings::add_verdict(const Label& label, const Operator& op, const Precision& precision,
                                  const Verdict& verdict) {
  const auto kernel = std::make_shared<const Kernel>(
      Kernel{.label = label, .op = &op, .outer = &op, .precision = &precision});
  add({.kind = verdict.kind,
       .origin = kernel,
       .grew = kernel,
       .error = verdict.error,
       .shape = verdict.shape,
       .evidence = verdict.evidence,
       .is_shared = verdict.is_shared,
       .snapshot = verdict.record ? verdict.record(label) : nullptr,
       .reached = {verdict.reached.empty() ? "result" : verdict.reached.front()},
       .effect = verdict.error,
       .limit = verdict.limit});
}

std::optional<double> PendingFindings::chosen_tolerance(const Kernel& kernel) const {
  return tolerance_for(options_.tolerance, *kernel.label.op);
}

double PendingFindings::tolerance(const ErrorState& state) const {
  const std::optional<double> at_origin = chosen_tolerance(*state.cause->origin);
  const std::optional<double> where_it_grew = chosen_tolerance(*state.cause->grew);
  if (at_origin || where_it_grew) return std::max(at_origin.value_or(0), where_it_grew.value_or(0));
  return std::max(default_tolerance(*state.precision), kAboveOrdinary * state.ordinary);
}

void PendingFindings::reach(const ErrorState& state, const char* what, double scale) const {
  if (!state.cause || state.is_noise) return;
  if (options_.stage == "backward" && what != std::string_view("gradient")) return;
  Cause& cause = *state.cause;
  double error = state.error;
  if (cause.is_gradient_noise && scale > state.norm) error = state.absolute / scale;
  if (!state.is_finite() && std::isinf(cause.peak)) error = std::numeric_limits<double>::infinity();
  const double limit = tolerance(state);
  if (error <= limit) return;
  cause.reached.insert(what);
  if (error <= cause.effect) return;
  cause.effect = error;
  cause.limit = limit;
}

void PendingFindings::scaler_skips() {
  scaler_skips_ = true;
  for (const std::shared_ptr<Cause>& cause : causes_) {
    if (cause->kind == Kind::kOverflow && cause->origin->label.stage == Stage::kBackward)
      cause->excuse = kScalerSkipped;
  }
}

void PendingFindings::enter(const Cause& cause) {
  const double tolerance = chosen_tolerance(*cause.grew).value_or(default_tolerance(*cause.grew->precision));
  if (cause.reached.empty() && cause.peak <= tolerance) return;
  Verdict verdict{.kind = cause.kind,
                  .error = cause.reached.empty() ? cause.peak : cause.effect,
                  .limit = cause.reached.empty() ? tolerance : cause.limit,
                  .dtype = cause.origin->precision->name,
                  .shape = cause.shape,
                  .evidence = cause.evidence,
                  .path = {step_of("origin", *cause.origin)},
                  .reached = {cause.reached.begin(), cause.reached.end()},
                  .excuse = cause.excuse,
                  .is_shared = cause.is_shared};
  if (cause.snapshot) verdict.record = [&](const Label& /*label*/) { return cause.snapshot; };
  if (cause.decision) verdict.path.push_back(step_of("flipped", *cause.decision));
  if (cause.grew != cause.origin) verdict.path.push_back(step_of("grew", *cause.grew));
  if (verdict.excuse.empty() && cause.reached.empty()) {
    verdict.excuse = substitutes_ ? kSubstituted : kReachedNothing;
  }
  reported_non_finite_ = reported_non_finite_ || (verdict.excuse.empty() && std::isinf(verdict.error));
  sink_(cause, verdict);
}

void PendingFindings::flush() {
  has_received_ = false;
  for (const std::shared_ptr<Cause>& cause : std::exchange(causes_, {})) enter(*cause);
}

}  // namespace freebench::rules
