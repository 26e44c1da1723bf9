#include "rules/pending_findings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "common/patterns.h"
#include "rules/excuses.h"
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

/// Whether it has reached only what a step with a backward pass at most logs.
bool is_only_logged(const Cause& cause) {
  return std::ranges::all_of(cause.reached, [](const std::string& each) {
    return each == name_of(Reach::kRead) || each == name_of(Reach::kKept);
  });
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

bool PendingFindings::reach(const ErrorState& state, Reach what) {
  if (!state.is_wrongly_infinite() || (options_.stage == "backward" && what != Reach::kGradient))
    return false;
  if (state.non_finite.origin && !origins.reach(state.non_finite, what)) return false;
  Cause& cause = *state.cause;
  cause.reached.insert(name_of(what));
  cause.effect = std::numeric_limits<double>::infinity();
  cause.limit = chosen_tolerance(*cause.origin).value_or(default_tolerance(*state.precision));
  return true;
}

void PendingFindings::enter(const Cause& cause) {
  const double tolerance =
      chosen_tolerance(*cause.amplified_at).value_or(default_tolerance(*cause.amplified_at->precision));
  const bool is_logged = has_backward && cause.non_finite && !cause.reached.empty() && is_only_logged(cause);
  Verdict verdict{.kind = cause.kind,
                  .error = cause.reached.empty() ? cause.error : cause.effect,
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
                  .is_minor = cause.is_minor || is_logged,
                  .advice = cause.advice};
  if (cause.snapshot) verdict.record = [&](const Label& /*label*/) { return cause.snapshot; };
  if (cause.decision) verdict.path.push_back(step_of("flipped", *cause.decision));
  if (cause.amplified_at != cause.origin) verdict.path.push_back(step_of("grew", *cause.amplified_at));
  if (verdict.excuse.empty() && cause.non_finite) verdict.excuse = origins.excuse_of(*cause.non_finite);
  // An infinity that float64 has too is exact, as the logarithm of a mask is.
  if (verdict.excuse.empty() && is_logged && cause.is_shared && !cause.non_finite->became_nan &&
      cause.non_finite->held != Finiteness::kNan)
    verdict.excuse = kOnlyRead;
  if (verdict.excuse.empty() && cause.reached.empty()) {
    verdict.excuse = substitutes_ ? kSubstituted : kReachedNothing;
  }
  reported_non_finite_ = reported_non_finite_ || verdict.excuse == kFromAnotherRank ||
                         (verdict.excuse.empty() && !verdict.is_minor && std::isinf(verdict.error));
  const bool is_trained =
      cause.reached.contains(name_of(Reach::kGradient)) || cause.reached.contains(name_of(Reach::kWeight));
  spoilt_training_ = spoilt_training_ || (is_trained && verdict.excuse.empty() && std::isinf(verdict.error));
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
  has_backward = false;
}

}  // namespace freebench::rules
