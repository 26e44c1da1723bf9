#include "rules/culprit.h"

#include <cmath>

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/quantization.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

bool is_solver(const Kernel& kernel) {
  return kernel.op->is(Family::kSolvers) || kernel.outer->is(Family::kSolvers);
}

double rounding_at(const Link& link) { return one_rounding(*link.kernel->precision); }

Distance own_error_of(const Route& route) {
  if (route.own_error) return *route.own_error;
  Distance estimated = route.origin->distance;
  estimated.error *= std::sqrt(route.origin->own);
  estimated.worst_block = 0;
  return estimated;
}

bool is_inexact(const Route& route) {
  return finite_error(own_error_of(route)) > kAboveFloor * rounding_at(*route.origin);
}

/// Whether the values below the normal range can have made most of the origin's own error.
bool underflows(const Route& route) {
  const Distance own = own_error_of(route);
  const Precision& precision = *route.origin->kernel->precision;
  const double most =
      precision.roundoff * precision.smallest_normal * std::sqrt(static_cast<double>(own.subnormal));
  // Values that vanish all err to one side, so a later sum can magnify even a small loss.
  const bool matters = is_inexact(route) || (route.magnifier != nullptr && own.flushed > 0);
  return matters && most > kMajority * own.error;
}

/// Whether the error both arose and grew within one call of an operator that is no sum, product or solver.
bool is_within_formula(const Kernel& origin, const Kernel& here) {
  const auto is_arithmetic = [](const Operator& op) {
    return op.is(Family::kSums) || op.is(Family::kProducts);
  };
  return here.op != here.outer && origin.precision == here.precision && !is_solver(here) &&
         !here.outer->is(Family::kAdds) && !is_arithmetic(*here.outer) && !is_arithmetic(*here.op) &&
         origin.label.op == here.label.op && origin.label.ordinal == here.label.ordinal &&
         origin.label.stage == here.label.stage;
}

Cause cause_at(const Link& blamed, const Link* magnifier, const Symptoms& symptoms, std::string evidence) {
  const Link& last = magnifier != nullptr ? *magnifier : blamed;
  return {.kind = classify(symptoms),
          .origin = blamed.kernel,
          .amplified_at = last.kernel,
          .error = last.error,
          .gain = last.error / std::max(last.came_in, rounding_at(blamed)),
          .shape = {last.shape.begin(), last.shape.end()},
          .evidence = std::move(evidence),
          .is_of_range = blamed.is_of_range,
          .explain = last.explain};
}

std::string growth_in(const Link& magnifier) {
  return name_of(*magnifier.kernel) + " raises the relative error from " + relative_size(magnifier.came_in) +
         " to " + relative_size(magnifier.error) + '.';
}

Cause of_quantizer(const Route& route) {
  const Quantizer& quantizer = *route.origin->quantizer;
  const Link* magnifier = quantizer.is_unsound ? nullptr : route.magnifier;
  const std::string plain =
      "The values are quantised here, with an error of " + percent(quantizer.error) + '.';
  Cause cause = cause_at(*route.origin, magnifier, {.is_quantized = true},
                         (quantizer.evidence.empty() ? plain : quantizer.evidence) +
                             (magnifier != nullptr ? " Then " + growth_in(*magnifier) : ""));
  cause.origin = quantizer.kernel;
  if (magnifier == nullptr) cause.amplified_at = cause.origin;
  cause.advice = quantizer.advice;
  return cause;
}

Cause of_underflow(const Route& route) {
  const Link& origin = *route.origin;
  const Distance own = own_error_of(route);
  Cause cause =
      cause_at(origin, nullptr, {.underflows = true},
               "The values of " + name_of(*origin.kernel) + " are too small for their dtype; " +
                   std::to_string(own.flushed) + " of " + std::to_string(own.count) +
                   " became 0, and the relative error is " + relative_size(finite_error(own)) + '.');
  cause.is_own = is_inexact(route);
  if (!cause.is_own && route.magnifier != nullptr) cause.evidence += " Then " + growth_in(*route.magnifier);
  return cause;
}

Cause of_inexact_kernel(const Route& route) {
  const Link& origin = *route.origin;
  const Kernel& kernel = *origin.kernel;
  const auto is_solved = [](const Source& each) { return is_solver(*each.link->kernel); };
  // Float32 has digits to spare for 16-bit data, however its terms cancel.
  const bool has_spare_digits =
      kernel.op->is(Family::kSumsInFloat32) && kernel.precision->roundoff > kFloat32.roundoff;
  const bool cancels = kernel.op->is(Family::kProducts) || kernel.op->is(Family::kAdds) ||
                       (kernel.op->is(Family::kSums) && !origin.sources.empty() && origin.cancels);
  Cause cause = cause_at(origin, nullptr,
                         {.moved_by_noise = origin.is_moved_by_noise,
                          .loses_increments = kernel.op->is(Family::kAccumulates),
                          .amplifies = is_solver(kernel) || std::ranges::any_of(origin.sources, is_solved),
                          .cancels = cancels && !has_spare_digits,
                          .is_own = true},
                         "On the inputs that it had, " + name_of(kernel) + " is off by " +
                             relative_size(finite_error(own_error_of(route))) + ", where rounding explains " +
                             relative_size(rounding_at(origin)) + '.');
  cause.is_own = cause.kind != Kind::kIllConditioned || is_solver(kernel);
  return cause;
}

/// Roundings of random signs grow with the root of their number. Those of one sign, as when increments are
/// lost, grow with the number itself; and anything beyond that, the recurrence has multiplied.
std::optional<Cause> of_loop(const Route& route) {
  const Link& last = *route.last_turn;
  const double turns = route.turns;
  const double roundings = last.error / rounding_at(last);
  if (turns < kFewValues || roundings < kAboveFloor) return std::nullopt;
  const bool multiplies = roundings > kAboveFloor * kMagnified * turns;
  const bool is_one_sided = !multiplies && roundings > kMagnified * std::sqrt(turns);
  const bool loses = is_one_sided && last.kernel->op->is(Family::kUpdates);
  const Distance own = own_error_of(route);
  const bool is_biased = is_one_sided && !loses && route.own_error &&
                         std::abs(own.along) > kMajority * own.error * own.reference;
  return cause_at(last, nullptr, {.loses_increments = loses, .amplifies = multiplies, .is_own = is_biased},
                  "Over " + std::to_string(route.turns) +
                      " iterations of a loop the relative error grows to " + relative_size(last.error) +
                      (loses       ? ", as increments are rounded away."
                       : is_biased ? ", as this call always errs to one side."
                                   : "."));
}

Cause of_magnified_rounding(const Route& route) {
  const Link& origin = *route.origin;
  const Link& magnifier = *route.magnifier;
  const std::string growth = growth_in(magnifier);
  if (is_within_formula(*origin.kernel, *magnifier.kernel))
    return cause_at(magnifier, nullptr, {.is_own = true},
                    "The operator's own formula rounds a value, and its " + growth);
  const Symptoms symptoms{.amplifies = is_solver(*magnifier.kernel), .cancels = magnifier.cancels};
  if (!symptoms.amplifies && !symptoms.cancels && route.cancellation != nullptr &&
      !origin.kernel->outer->is(Family::kCasts))
    return cause_at(*route.cancellation, &magnifier, {.cancels = true},
                    "Some values cancel here, and then " + growth);
  if (!symptoms.amplifies && !symptoms.cancels)
    return cause_at(origin, &magnifier, {}, "The result is rounded here, and then " + growth);
  if (origin.kernel->outer->is(Family::kCasts) && magnifier.kernel->label.stage == Stage::kForward)
    return cause_at(origin, &magnifier, symptoms, "This cast rounds the values, and " + growth);
  // Any rounding of its terms would do the same, so the formula is to blame; but not that of another module.
  if (origin.kernel->label.place->module != magnifier.kernel->label.place->module)
    return cause_at(origin, &magnifier, symptoms, "The result is rounded here, and then " + growth);
  return cause_at(magnifier, nullptr, symptoms, "Its inputs are rounded, and " + growth);
}

}  // namespace

Cause culprit_on(const Route& route) {
  const Link& origin = *route.origin;
  if (origin.quantizer) return of_quantizer(route);
  if (origin.kernel->op->is(Family::kCompiledResult)) {
    return cause_at(origin, nullptr, {.is_compiled = true},
                    "The compiled result is off by " + relative_size(origin.error) +
                        ", and that of the same graph run eagerly by at most " +
                        relative_size(std::max(origin.came_in, rounding_at(origin))) + '.');
  }
  if (underflows(route)) return of_underflow(route);
  if (route.magnifier != nullptr && route.magnifier->magnifies_underflow_at) {
    Cause cause = cause_at(origin, route.magnifier, {.underflows = true},
                           "Values underflow here, and then " + growth_in(*route.magnifier));
    cause.origin = route.magnifier->magnifies_underflow_at;
    return cause;
  }
  if (origin.is_choice)
    return cause_at(origin, nullptr, {},
                    "The other side of this comparison is rounded to " +
                        std::string(origin.kernel->precision->name) + ", which flips it.");
  if (is_inexact(route) || origin.is_moved_by_noise) return of_inexact_kernel(route);
  if (route.decision != nullptr) {
    Cause cause =
        cause_at(origin, route.magnifier, {},
                 "Rounding here flips " + percent(route.decision->error * route.decision->error / 2) +
                     " of the choices of " + name_of(*route.decision->kernel) + '.');
    cause.decision = route.decision->kernel;
    return cause;
  }
  const double gain = route.magnifier != nullptr ? route.magnifier->error / route.magnifier->came_in : 0;
  if (std::optional<Cause> cause = of_loop(route); cause && cause->error > gain * rounding_at(origin))
    return std::move(*cause);
  if (route.magnifier != nullptr) return of_magnified_rounding(route);
  return cause_at(origin, nullptr, {}, rounding_in(origin.kernel).evidence);
}

std::string name_of(const Kernel& kernel) { return kernel.op->name->substr(kernel.op->name->find('.') + 1); }

Cause rounding_in(const KernelRef& kernel) {
  return {.origin = kernel,
          .amplified_at = kernel,
          .evidence = "The result of " + name_of(*kernel) + " is rounded to " +
                      std::string(kernel->precision->name) + " here."};
}

bool is_remarkable(const Route& route) {
  return route.origin->quantizer || route.origin->cause || underflows(route) || is_inexact(route) ||
         (route.magnifier != nullptr && route.magnifier->error > kAboveFloor * route.magnifier->came_in);
}

}  // namespace freebench::rules
