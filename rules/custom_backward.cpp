#include "rules/custom_backward.h"

#include <cmath>

#include "common/text.h"
#include "rules/absorption.h"
#include "rules/exemptions.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {

std::optional<Verdict> assess_slopes(const Slopes& slopes, const Precision& precision,
                                     std::optional<double> tolerance) {
  const double claimed = std::sqrt(dot(slopes.claimed, slopes.claimed));
  const double measured = std::sqrt(dot(slopes.measured, slopes.measured));
  const auto distance = [&](double factor) {
    double norm = 0;
    for (std::size_t i = 0; i < slopes.claimed.size(); ++i)
      norm = std::hypot(norm, slopes.claimed[i] - (factor * slopes.measured[i]));
    return norm;
  };
  const double limit = tolerance.value_or(default_tolerance(precision));
  const bool is_flat = measured <= slopes.doubt;
  const double error = distance(1) / (is_flat ? claimed : measured);
  if (!(distance(1) > kSmoothness * slopes.doubt) || error <= limit) return std::nullopt;

  const double factor = dot(slopes.claimed, slopes.measured) / (measured * measured);
  const bool has_pattern = error > kLeastGradientError;  // a smaller error fits any factor near 1
  const bool is_multiple = !is_flat && has_pattern && distance(factor) <= kLeastGradientError * claimed;
  const std::string how =
      is_flat        ? "is not zero, although the result does not change with it"
      : claimed == 0 ? "is zero, although the result changes with it"
      : is_multiple  ? "is " + brief(factor) + " times the slope of the result"
                     : "is " + percent(error) + " off the slope of the result" +
                           (has_pattern ? ", and no multiple of it: a term is missing or wrong" : "");
  const bool is_on_purpose =
      is_flat || slopes.has_steps || slopes.is_identity || (slopes.passes_through && !is_multiple);
  return Verdict{
      .kind = classify({.is_not_slope = true}),
      .error = error,
      .limit = limit,
      .evidence = "By finite differences in float64, the gradient of " + slopes.argument + ' ' + how + '.',
      .input = slopes.argument,
      .reached = {"gradient"},
      .excuse = is_on_purpose ? kSurrogate : "",
      .is_shared = true};
}

}  // namespace freebench::rules
