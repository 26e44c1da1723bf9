#include "rules/diagnosis.h"

#include <algorithm>
#include <limits>

#include "common/text.h"
#include "rules/culprit.h"
#include "rules/excuses.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::optional<Distance> on_real_inputs(const Observation& seen) {
  return seen.inputs.empty() ? seen.distance : seen.experiments.on_real_inputs();
}

Cause cause_at(const Observation& seen, const Symptoms& symptoms, double error, std::string evidence,
               const KernelRef& origin = nullptr) {
  return {.kind = classify(symptoms),
          .origin = origin ? origin : seen.kernel,
          .amplified_at = seen.kernel,
          .error = error,
          .gain = error,
          .shape = {seen.shape.begin(), seen.shape.end()},
          .evidence = std::move(evidence),
          .is_unexplained = !seen.experiments.has_tensors()};
}

std::string share_of(const Observation& seen, std::int64_t count) {
  return std::to_string(count) + " of " + std::to_string(seen.distance.count) + " values of " +
         name_of(*seen.kernel);
}

bool belongs_to(const Observation& seen, Family family) { return seen.kernel->op->is(family); }

/// An earlier fault, if that is what has pushed an input over an edge.
std::optional<Cause> fault_behind(const Observation& seen) {
  const auto worst = std::ranges::max_element(seen.inputs, {}, &ErrorState::error);
  if (worst == seen.inputs.end() || !(*worst)->trail ||
      (*worst)->error <= default_tolerance(*(*worst)->precision))
    return std::nullopt;
  const std::array end{Source{(*worst)->trail}};
  const std::optional<Route> route = Trail(end).likeliest_route();
  if (!route || !is_remarkable(*route)) return std::nullopt;
  Cause cause = route->origin->cause ? *route->origin->cause : culprit_on(*route);
  cause.error = kInfinity;
  cause.is_unexplained = !seen.experiments.has_tensors();
  return cause;
}

/// A clamp picks values, so any error that it adds is the rounding of its bounds.
KernelRef rounded_bound_behind(const Observation& seen) {
  for (const ErrorState* input : seen.inputs) {
    if (input->trail && input->trail->kernel->op->is(Family::kClamps) && input->trail->own > kMajority)
      return input->trail->kernel;
  }
  return nullptr;
}

}  // namespace

KernelRef underflow_behind(const Observation& seen) {
  const auto flushed =
      std::ranges::find_if(seen.inputs, [](const ErrorState* input) { return input->flushed_at != nullptr; });
  if (flushed == seen.inputs.end()) return nullptr;
  const std::optional<Distance> with_same_zeros = seen.experiments.with_same_underflow();
  const auto wrong = static_cast<double>(mismatches(seen.distance.non_finite));
  if (!with_same_zeros) return wrong > 0 ? (*flushed)->flushed_at : nullptr;
  const double left = wrong > 0 ? static_cast<double>(mismatches(with_same_zeros->non_finite)) / wrong
                                : with_same_zeros->error / seen.distance.error;
  const bool explains = left <= kMajority;
  return explains ? (*flushed)->flushed_at : nullptr;
}

InputValues input_values_of(const Observation& seen) {
  InputValues given = seen.experiments.input_values();
  for (const ErrorState* input : seen.inputs) {
    given.nan = given.nan || input->has_nan;
    given.infinity = given.infinity || input->has_infinity;
  }
  return given;
}

std::optional<Cause> diagnose_shared(const Observation& seen, const InputValues& given) {
  const NonFinite& counts = seen.distance.non_finite;
  if (belongs_to(seen, Family::kCompiledResult)) return std::nullopt;
  if (given.as_constant) {
    if (seen.kernel->op != seen.kernel->outer) return std::nullopt;  // an operator's own mask
    Cause cause = cause_at(seen, {.exceeds_range = true}, kInfinity,
                           share_of(seen, counts.shared_nan + counts.shared_infinite) + " are not finite.");
    cause.excuse = kAskedFor;
    return cause;
  }
  if (counts.shared_nan > 0) {
    if (std::ranges::any_of(seen.inputs, &ErrorState::has_nan)) return std::nullopt;
    return cause_at(
        seen, {.is_non_finite = true}, kInfinity,
        share_of(seen, counts.shared_nan) + (given.nan ? " are NaN, as an input already held NaN."
                                                       : " are NaN, and a wider dtype gives the same."));
  }
  if (given.infinity) return std::nullopt;
  return cause_at(
      seen, {.exceeds_range = !given.zero, .is_non_finite = true}, kInfinity,
      share_of(seen, counts.shared_infinite) + " are infinite, and a wider dtype gives the same.");
}

std::optional<Cause> diagnose_routing(const ErrorState& choices) {
  const double limit = std::pow(far_off(*choices.precision), 2) / 2;  // see error_of_flips
  if (choices.flipped <= limit || choices.trail->of_zero > kMajority || choices.precision->is_quantized() ||
      !choices.decision->label.place->is_in_module)
    return std::nullopt;
  return Cause{
      .origin = choices.decision,
      .amplified_at = choices.decision,
      .error = choices.flipped,
      .evidence = "The rounding of its inputs flips " + percent(choices.flipped) + " of the choices of " +
                  name_of(*choices.decision) +
                  ". They decide shapes, so the wide run cannot follow them, and its errors leave them out.",
      .reached = {"routing"},
      .effect = choices.flipped,
      .limit = limit};
}

Cause diagnose_non_finite(const Observation& seen) {
  const NonFinite& counts = seen.distance.non_finite;
  const std::string what = counts.nan > 0 ? share_of(seen, counts.nan) + " are NaN"
                                          : share_of(seen, counts.infinite) + " are infinite";
  const Precision& precision = seen.own;
  const double largest = seen.distance.largest;
  const bool overflows = largest > precision.largest;
  if (std::optional<Cause> earlier = fault_behind(seen);
      earlier && (!overflows || earlier->kind == Kind::kUnderflow)) {
    earlier->evidence += " Then " + what + '.';
    return std::move(*earlier);
  }
  if (belongs_to(seen, Family::kCompiledResult)) {
    return cause_at(seen, {.is_compiled = true}, kInfinity,
                    std::to_string(counts.nan + counts.infinite) + " of " +
                        std::to_string(seen.distance.count) +
                        " compiled values are not finite, where those of the same graph run eagerly are.");
  }
  if (const KernelRef flushed_at = overflows ? nullptr : underflow_behind(seen)) {
    return cause_at(seen, {.underflows = true}, kInfinity,
                    "Values underflow to 0 here, and then " + what + '.', flushed_at);
  }
  if (overflows) {
    return cause_at(seen, {.exceeds_range = true}, kInfinity,
                    what + ": the largest is " + brief(largest) + ", and " + std::string(precision.name) +
                        " ends at " + brief(precision.largest) + '.');
  }
  const std::optional<Distance> own = on_real_inputs(seen);
  if (own && mismatches(own->non_finite) > 0) {
    return cause_at(
        seen, {.exceeds_range = counts.infinite > 0, .is_non_finite = true}, kInfinity,
        what + ", from a value inside it that leaves the range of " + std::string(precision.name) + '.');
  }
  if (const KernelRef clamp = rounded_bound_behind(seen)) {
    const std::string dtype(clamp->precision->name);
    Cause cause = cause_at(
        seen, {.is_non_finite = true}, kInfinity,
        "The bound of this clamp rounds to the edge of the domain in " + dtype + ", and then " + what + '.',
        clamp);
    cause.advice =
        "Choose a bound that " + dtype + " can tell from the edge, or clamp and compute in a wider dtype.";
    return cause;
  }
  return cause_at(seen, {.is_non_finite = true}, kInfinity,
                  what + ": rounding put an input on a pole or outside the domain.");
}

}  // namespace freebench::rules
