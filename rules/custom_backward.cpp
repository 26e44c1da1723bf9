#include "rules/custom_backward.h"

#include <cmath>

#include "common/text.h"
#include "rules/absorption.h"
#include "rules/excuses.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {

std::optional<Verdict> assess_derivatives(const DirectionalDerivatives& derivatives,
                                          const Precision& precision, std::optional<double> tolerance) {
  const double claimed = std::sqrt(dot(derivatives.claimed, derivatives.claimed));
  const double measured = std::sqrt(dot(derivatives.measured, derivatives.measured));
  const auto distance = [&](double factor) {
    double norm = 0;
    for (std::size_t i = 0; i < derivatives.claimed.size(); ++i)
      norm = std::hypot(norm, derivatives.claimed[i] - (factor * derivatives.measured[i]));
    return norm;
  };
  const double limit = tolerance.value_or(default_tolerance(precision));
  const bool is_flat = measured <= derivatives.uncertainty;
  const double error = distance(1) / (is_flat ? claimed : measured);
  if (!(distance(1) > kSmoothness * derivatives.uncertainty) || error <= limit) return std::nullopt;

  // A search that ends after some halvings is a staircase, whose treads have another slope than the whole.
  double off_the_whole = derivatives.over_wide_steps.empty() ? HUGE_VAL : 0;
  for (std::size_t i = 0; i < derivatives.over_wide_steps.size(); ++i)
    off_the_whole = std::hypot(off_the_whole, derivatives.claimed[i] - derivatives.over_wide_steps[i]);
  if (kAboveFloor * off_the_whole < distance(1)) return std::nullopt;

  const double factor = dot(derivatives.claimed, derivatives.measured) / (measured * measured);
  const bool has_pattern = error > kLeastGradientError;  // a smaller error fits any factor near 1
  const bool is_multiple = !is_flat && has_pattern && distance(factor) <= kLeastGradientError * claimed;
  const std::string how =
      is_flat        ? "is not zero, although the result does not change with it"
      : claimed == 0 ? "is zero, although the result changes with it"
      : is_multiple  ? "is " + brief(factor) + " times the true derivative"
                     : "is " + percent(error) + " off the true derivative" +
                           (has_pattern ? ", and no multiple of it: a term is missing or wrong" : "");
  const bool is_on_purpose = is_flat || derivatives.has_steps || derivatives.is_identity ||
                             (derivatives.passes_through && !is_multiple);
  return Verdict{.kind = classify({.is_not_slope = true}),
                 .error = error,
                 .limit = limit,
                 .evidence = "By finite differences in float64, the gradient of " + derivatives.argument +
                             ' ' + how + '.',
                 .input = derivatives.argument,
                 .reached = {"gradient"},
                 .excuse = is_on_purpose ? kSurrogate : "",
                 .is_shared = true};
}

}  // namespace freebench::rules
