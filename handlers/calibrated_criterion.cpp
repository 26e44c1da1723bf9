#include <limits>

#include "compare/tolerance.h"
#include "handlers/criterion.h"
#include "handlers/explain.h"

namespace freebench::handlers {

namespace {

/// The norm that the result would have if its values were as large as those of the largest result beside it.
double scale_beside(const Trial& trial, const ResultPair& pair) {
  double typical = 0;
  for (const ResultPair& other : trial.pairs) {
    const compare::Distance& each = other.measured->distance;
    if (&other == &pair || each.count == 0 || trial.is_listwise) continue;
    typical = std::max(typical, each.reference / std::sqrt(static_cast<double>(each.count)));
  }
  return typical * std::sqrt(static_cast<double>(pair.measured->distance.count));
}

}  // namespace

Assessment assess_calibrated(const Trial& trial, const ResultPair& pair, std::optional<double> tolerance) {
  const compare::Distance& distance = pair.measured->distance;
  const double moved = trial.perturbation();
  // Under noise, a NaN or an infinity that only the second run has comes from an input pushed over an edge.
  const bool edge = moved > 0 && distance.non_finite.nan + distance.non_finite.infinite == 0;
  const bool non_finite = compare::mismatches(distance.non_finite) > 0 && !edge;
  Assessment assessment{.error = non_finite ? std::numeric_limits<double>::infinity()
                                            : compare::finite_error(distance)};

  double limit = 0;
  if (tolerance) {
    limit = *tolerance;
  } else if (trial.expectation != Expectation::kIdentical) {
    limit = std::max(compare::default_tolerance(*trial.precision), 2 * compare::kJump * moved);
    if (trial.is_sum) limit *= compare::chance_shrinking(distance.count);
  }
  if (assessment.error <= limit) return assessment;
  // A result that is next to nothing is judged on the scale at which it is used: that of the results beside
  // it.
  if (!non_finite && !tolerance && distance.error <= limit * scale_beside(trial, pair)) return {};

  std::string measured = "the relative error is " + brief(assessment.error) + " (limit " + brief(limit) + ')';
  if (moved > 0) measured += ", " + brief(assessment.error / moved) + " times the perturbation";
  assessment.verdict = explain(trial, pair, edge ? compare::NonFinite() : distance.non_finite,
                               assessment.error, limit, measured);
  return assessment;
}

}  // namespace freebench::handlers
