#include "rules/pending_findings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "common/patterns.h"
#include "rules/exemptions.h"
#include "rules/quantization.h"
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

bool is_residual(const Cause& cause) { return cause.is_measured && !cause.is_used; }

bool counts(const std::shared_ptr<Cause>& cause) {
  return !cause->reached.empty() && cause->excuse.empty() && !is_residual(*cause);
}

}  // namespace

std::shared_ptr<Cause> PendingFindings::add(Cause cause) {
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
       .amplified_at = kernel,
       .error = verdict.error,
       .shape = verdict.shape,
       .evidence = verdict.evidence,
       .is_shared = verdict.is_shared,
       .input = verdict.input,
       .advice = verdict.advice,
       .excuse = verdict.excuse,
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
  const std::optional<double> where_it_grew = chosen_tolerance(*state.cause->amplified_at);
  if (at_origin || where_it_grew) return std::max(at_origin.value_or(0), where_it_grew.value_or(0));
  if (state.cause->is_unsound_quantizer) return quantizer_tolerance(state.ordinary);
  return std::max(default_tolerance(*state.precision), kAboveOrdinary * state.ordinary);
}

void PendingFindings::reach(const ErrorState& state, Reach what, double scale) {
  if (!state.cause || state.is_noise) return;
  if (options_.stage == "backward" && what != Reach::kGradient) return;
  if (state.non_finite.origin && !origins.reach(state.non_finite, what)) return;
  Cause& cause = *state.cause;
  double error = std::max(state.error, state.rest_error);
  if (cause.is_gradient_noise && scale > state.norm) error = state.absolute / scale;
  if (!state.is_finite() && std::isinf(cause.peak)) error = std::numeric_limits<double>::infinity();
  const double limit = tolerance(state);
  if (error <= limit) return;
  cause.reached.insert(name_of(what));
  cause.is_used = cause.is_used || !state.is_residual;
  if (error <= cause.effect) return;
  cause.effect = error;
  cause.limit = limit;
}

void PendingFindings::reach_gradients(std::span<const std::shared_ptr<const ErrorState>> gradients) {
  double squares = 0;
  double count = 0;
  std::map<const Cause*, double> squared_errors;
  for (const auto& each : gradients) {
    squares += each->norm * each->norm;
    count += static_cast<double>(each->count);
    if (!each->is_noise) squared_errors[each->cause.get()] += std::pow(each->error * each->norm, 2);
  }
  for (const auto& each : gradients) {
    if (!each->cause) continue;
    if (!each->is_finite() || chosen_tolerance(*each->cause->origin) ||
        chosen_tolerance(*each->cause->amplified_at) ||
        each->absolute > far_off(*each->precision) * each->norm ||
        squared_errors[each->cause.get()] > std::pow(tolerance(*each), 2) * squares)
      reach(*each, Reach::kGradient, std::sqrt(squares / count * static_cast<double>(each->count)));
  }
}

bool PendingFindings::has_finding() const { return std::ranges::any_of(causes_, counts); }

void PendingFindings::add_shares(std::span<const SiteShare> sites, double error, const Precision& precision,
                                 const std::string& parameter) {
  if (sites.empty()) return;
  // What sound quantisation costs is stated, and is no finding.
  if (!has_finding() && !precision.is_quantized()) {
    const double limit = chosen_tolerance(*sites.front().kernel).value_or(default_tolerance(precision));
    if (std::optional<Cause> cause = diagnose_shares(sites, error, limit, precision, parameter))
      add(std::move(*cause));
  }
  const bool is_alone = std::ranges::count_if(causes_, counts) == 1;
  for (const std::shared_ptr<Cause>& cause : causes_) {
    if (!counts(cause) || !parameter.empty()) continue;
    if (is_alone) correct_origin(*cause, sites);
    cause->gain_of_repair = gain_of(*cause, sites, error);
  }
}

void PendingFindings::enter(const Cause& cause) {
  const double tolerance =
      chosen_tolerance(*cause.amplified_at).value_or(default_tolerance(*cause.amplified_at->precision));
  if (cause.reached.empty() && cause.peak <= tolerance) return;
  Verdict verdict{.kind = cause.kind,
                  .error = cause.reached.empty() ? cause.peak : cause.effect,
                  .limit = cause.reached.empty() ? tolerance : cause.limit,
                  .dtype = cause.origin->precision->name,
                  .shape = cause.shape,
                  .evidence = cause.evidence,
                  .input = cause.input,
                  .path = {step_of("origin", *cause.origin)},
                  .reached = {cause.reached.begin(), cause.reached.end()},
                  .excuse = cause.excuse,
                  .gain = cause.gain_of_repair,
                  .is_shared = cause.is_shared,
                  .advice = cause.advice};
  if (cause.snapshot) verdict.record = [&](const Label& /*label*/) { return cause.snapshot; };
  if (cause.decision) verdict.path.push_back(step_of("flipped", *cause.decision));
  if (cause.amplified_at != cause.origin) verdict.path.push_back(step_of("grew", *cause.amplified_at));
  if (verdict.excuse.empty() && cause.non_finite) verdict.excuse = origins.excuse_of(*cause.non_finite);
  if (verdict.excuse.empty() && is_residual(cause)) verdict.excuse = kResidual;
  if (verdict.excuse.empty() && cause.reached.empty()) {
    verdict.excuse = substitutes_ ? kSubstituted : kReachedNothing;
  }
  reported_non_finite_ = reported_non_finite_ || verdict.excuse == kFromAnotherRank ||
                         (verdict.excuse.empty() && std::isinf(verdict.error));
  sink_(cause, verdict);
}

void PendingFindings::flush() {
  has_received = false;
  std::shared_ptr<Cause> unscaled;
  for (const std::shared_ptr<Cause>& cause : std::exchange(causes_, {})) {
    const Kernel& origin = *cause->origin;
    if (cause->reached.empty() ||
        !lacks_loss_scale(cause->kind, origin.precision->name, origin.label.stage)) {
      enter(*cause);
    } else if (!unscaled || cause->effect > unscaled->effect) {
      unscaled = cause;
    }
  }
  if (unscaled) {
    if (!unscaled_at_) unscaled_at_ = unscaled->origin;
    unscaled->origin = unscaled_at_;
    enter(*unscaled);
  }
  origins.end_step();
}

}  // namespace freebench::rules
