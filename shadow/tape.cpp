#include "shadow/tape.h"

#include <cmath>
#include <limits>

#include "compare/tolerance.h"
#include "report/patterns.h"

namespace freebench::shadow {
namespace {

constexpr const char* kScalerExcuse = "the loss scaler skipped this step";

/// What is reached must be this much worse than ordinary, or ordinary rounding may be all that is left in it.
constexpr double kAboveOrdinary = 3;

PathStep step_of(const char* role, const Kernel& kernel) {
  const Place& place = *kernel.label.place;
  return {.role = role,
          .api = kernel.label.api(),
          .module = place.module,
          .file = place.file,
          .line = place.line};
}

}  // namespace

Tape::Tape(const Options& options, Ledger& ledger) : options_(options), ledger_(ledger) {}

std::shared_ptr<Cause> Tape::add(Cause cause) {
  if (scaler_skips_ && std::isinf(cause.error)) cause.excuse = kScalerExcuse;
  if (has_received_ && cause.needs_non_finite_input && cause.excuse.empty()) {
    cause.excuse = "it came with the gradients of another rank";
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

void Tape::add_verdict(const Label& label, const intercept::Operator& op, const compare::Precision& precision,
                       const Verdict& verdict) {
  const auto kernel = std::make_shared<const Kernel>(
      Kernel{.label = label, .op = &op, .outer = &op, .precision = &precision});
  add({.kind = verdict.kind,
       .origin = kernel,
       .grew = kernel,
       .error = verdict.error,
       .shape = verdict.shape,
       .evidence = verdict.evidence,
       .reached = {"result"},
       .effect = verdict.error,
       .limit = verdict.limit});
}

std::optional<double> Tape::chosen_tolerance(const Kernel& kernel) const {
  return tolerance_for(options_.tolerance, *kernel.label.op);
}

double Tape::tolerance(const Trace& trace) const {
  const std::optional<double> at_origin = chosen_tolerance(*trace.cause->origin);
  const std::optional<double> where_it_grew = chosen_tolerance(*trace.cause->grew);
  if (at_origin || where_it_grew) return std::max(at_origin.value_or(0), where_it_grew.value_or(0));
  return std::max(compare::default_tolerance(*trace.precision), kAboveOrdinary * trace.ordinary);
}

void Tape::reach(const Trace& trace, const char* what, double scale) const {
  if (!trace.cause || trace.is_noise) return;
  if (options_.stage == "backward" && what != std::string_view("gradient")) return;
  Cause& cause = *trace.cause;
  double error = trace.error;
  if (cause.is_gradient_noise && scale > trace.norm) error = trace.absolute / scale;
  if (!trace.is_finite() && std::isinf(cause.peak)) error = std::numeric_limits<double>::infinity();
  const double limit = tolerance(trace);
  if (error <= limit) return;
  cause.reached.insert(what);
  if (error <= cause.effect) return;
  cause.effect = error;
  cause.limit = limit;
}

void Tape::scaler_skips() {
  scaler_skips_ = true;
  for (const std::shared_ptr<Cause>& cause : causes_) {
    if (cause->kind == Kind::kOverflow && cause->origin->label.stage == Stage::kBackward)
      cause->excuse = kScalerExcuse;
  }
}

void Tape::enter(const Cause& cause) {
  const double tolerance =
      chosen_tolerance(*cause.grew).value_or(compare::default_tolerance(*cause.grew->precision));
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
  if (cause.recording) verdict.record = [&](const Label& /*label*/) { return cause.recording; };
  if (cause.decision) verdict.path.push_back(step_of("flipped", *cause.decision));
  if (cause.grew != cause.origin) verdict.path.push_back(step_of("grew", *cause.grew));
  if (verdict.excuse.empty() && cause.reached.empty()) {
    verdict.excuse = options_.handler == "fix" ? "the wider result was substituted"
                                               : "it reached nothing that the program keeps or reads";
  }
  reported_non_finite_ = reported_non_finite_ || (verdict.excuse.empty() && std::isinf(verdict.error));
  enter_once(cause, verdict);
}

/// Without experiments, the same fault may be blamed on another call. It must not become a second finding.
void Tape::enter_once(const Cause& cause, const Verdict& verdict) {
  const Label& grew = cause.grew->label;
  const bool is_note = !verdict.excuse.empty();
  const Entered now{
      .label = cause.origin->label, .error = verdict.error, .is_explained = !cause.is_unexplained};
  const auto [entry, is_new] = entered_.try_emplace({grew.op, grew.stage, grew.place, is_note}, now);
  Entered& before = entry->second;
  if (!is_new && cause.is_unexplained && verdict.error <= compare::kJump * before.error &&
      ledger_.recur(before.label))
    return;
  const bool explains = !is_new && !before.is_explained && now.is_explained;
  ledger_.flag(now.label, {&verdict, 1}, explains ? &before.label : nullptr);
  before = now;
}

void Tape::settle() {
  has_received_ = false;
  for (const std::shared_ptr<Cause>& cause : std::exchange(causes_, {})) enter(*cause);
}

}  // namespace freebench::shadow
