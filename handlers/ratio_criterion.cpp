#include <cmath>

#include "handlers/criterion.h"
#include "handlers/explain.h"

namespace freebench::handlers {
namespace {

constexpr double kBackwardFloor = 1e-3;
constexpr double kCpuBiasLimit = 1e-4;
/// A value and its negative differ by twice their size.
constexpr double kFlippedSignError = 2;

Assessment against_cpu(const Trial& trial, const ResultPair& pair) {
  const double limit = trial.precision->cpu_tolerance;
  const compare::ScaledError& error = pair.measured->scaled_error;
  Assessment assessment{.error = error.worst};
  if (error.worst > limit) {
    assessment.verdict =
        explain(trial, pair, pair.measured->distance.non_finite, error.worst, limit,
                "the worst value is off by " + brief(error.worst) + " (limit " + brief(limit) + ')');
  } else if (error.mean > kCpuBiasLimit) {  // one-sided, as in msprobe
    assessment.verdict = explain(trial, pair, pair.measured->distance.non_finite, error.mean, kCpuBiasLimit,
                                 "the values are too high by " + brief(error.mean) + " on average");
  }
  return assessment;
}

}  // namespace

void measure(Trial& trial, bool for_ratio, compare::Readout* readout) {
  for (ResultPair& pair : trial.pairs) {
    compare::PairWanted wanted{.scaled_error = for_ratio && trial.expectation == Expectation::kReference};
    if (for_ratio && !wanted.scaled_error) {
      wanted.ratio_floor = trial.label.stage == Stage::kBackward
                               ? kBackwardFloor
                               : std::sqrt(compare::precision_of(pair.reference.scalar_type()).noise);
    }
    pair.measured = compare::measure(pair.actual, pair.reference, wanted, readout);
    pair.precision = &compare::precision_of(pair.actual.scalar_type());
    pair.shape.assign(pair.actual.sizes().begin(), pair.actual.sizes().end());
  }
}

Assessment assess_ratio(const Trial& trial, const ResultPair& pair, std::optional<double> learnt_limit) {
  if (trial.expectation == Expectation::kReference) return against_cpu(trial, pair);
  const double limit = trial.expectation == Expectation::kIdentical
                           ? 0
                           : learnt_limit.value_or(trial.precision->ratio_limit) - 1;
  const compare::Ratio& ratio = pair.measured->ratio;
  Assessment assessment{.error =
                            ratio.sign_flipped ? std::max(ratio.excess, kFlippedSignError) : ratio.excess};
  if (ratio.sign_flipped || ratio.excess > limit) {
    assessment.verdict = explain(trial, pair, pair.measured->distance.non_finite, assessment.error, limit,
                                 ratio.sign_flipped ? "a value has the other sign"
                                                    : "the worst value is off by " + brief(ratio.excess) +
                                                          " of its size (limit " + brief(limit) + ')');
    assessment.verdict->sign_flipped = ratio.sign_flipped;
  }
  return assessment;
}

}  // namespace freebench::handlers
