#include "rules/criteria.h"

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

/// Such as "3 of 512 values are infinite"; empty if the two sides have no NaN or infinity apart.
std::string describe_mismatches(const NonFinite& counts, std::int64_t size) {
  const std::string of = " of " + std::to_string(size) + " values are ";
  if (counts.nan > 0) return std::to_string(counts.nan) + of + "NaN";
  if (counts.infinite > 0) return std::to_string(counts.infinite) + of + "infinite";
  return counts.reference_only > 0 ? std::to_string(counts.reference_only) + of + "finite" : "";
}

Symptoms symptoms_of(const Comparison& result, const NonFinite& counts) {
  const Distance& distance = result.measured.distance;
  const bool jumps = finite_error(distance) > kToleratedRoundings * one_rounding(result.call);
  const bool is_own = jumps && !result.rounds_inputs;
  return {.varies = result.expectation == Expectation::kIdentical,
          .moved_by_noise = result.expectation == Expectation::kNearby,
          .exceeds_range = counts.infinite > 0 || distance.largest > result.own.largest,
          .underflows = mismatches(counts) == 0 && result.is_mostly_underflow(),
          .is_non_finite = mismatches(counts) > 0,
          .loses_increments = is_own && result.op.is(Family::kAccumulates),
          .amplifies = jumps && result.op.is(Family::kSolvers),
          .cancels = jumps && (result.op.is(Family::kProducts) || result.op.is(Family::kAdds)),
          .is_own = is_own};
}

/// `measured` says in numbers how far the finite values differ.
Verdict explain(const Comparison& result, const NonFinite& counts, double error, double limit,
                const std::string& measured) {
  constexpr std::array kSecondRuns{"a repeat", "a run on perturbed inputs", "a wider run",
                                   "a run on the CPU"};
  const std::string second_run = kSecondRuns.at(static_cast<std::size_t>(result.expectation));
  const std::string apart = describe_mismatches(counts, result.measured.distance.count);
  return {.kind = classify(symptoms_of(result, counts)),
          .error = error,
          .limit = limit,
          .evidence = (apart.empty() ? "Against " + second_run + ", " + measured
                                     : apart + ", but not in " + second_run) +
                      '.'};
}

/// In msprobe's tables. TF32 has the digits of float16.
std::size_t row_of(const Precision& precision) {
  return &precision == &kTFloat32 ? 0 : &precision - kPrecisions.data();
}

Assessment assess_against_cpu(const Comparison& result) {
  const double limit = kCpuTolerance[row_of(result.call)];
  const ScaledError& error = result.measured.scaled_error;
  const NonFinite& counts = result.measured.distance.non_finite;
  if (error.worst > limit) {
    return {error.worst,
            explain(result, counts, error.worst, limit,
                    "the worst value is off by " + brief(error.worst) + " (limit " + brief(limit) + ')')};
  }
  if (error.mean <= kCpuBiasLimit) return {.error = error.worst};
  return {error.worst, explain(result, counts, error.mean, kCpuBiasLimit,
                               "the values are too high by " + brief(error.mean) + " on average")};
}

double ratio_limit(const Precision& precision) { return kRatioLimit[row_of(precision)]; }

}  // namespace

Assessment assess_calibrated(const Comparison& result, std::optional<double> tolerance) {
  const Distance& distance = result.measured.distance;
  const double moved = result.perturbation;
  // Under noise, a NaN or an infinity that only the second run has comes from an input pushed over an edge.
  const bool edge = moved > 0 && distance.non_finite.nan + distance.non_finite.infinite == 0;
  const bool non_finite = mismatches(distance.non_finite) > 0 && !edge;
  const double error = non_finite ? HUGE_VAL : finite_error(distance);

  double limit = tolerance.value_or(0);
  if (!tolerance && (result.expectation != Expectation::kIdentical || result.adds_in_any_order)) {
    limit = std::max(default_tolerance(result.call), kAmplification * moved);
    if (result.op.is(Family::kSums) || result.stage == Stage::kBackward)
      limit *= chance_shrinking(distance.count);
  }
  if (error <= limit) return {.error = error};
  // A result that is next to nothing is used on the scale of the results beside it.
  const double scale = result.typical_beside * std::sqrt(static_cast<double>(distance.count));
  if (!non_finite && !tolerance && distance.error <= limit * scale) return {};

  std::string measured = "the relative error is " + brief(error) + " (limit " + brief(limit) + ')';
  if (moved > 0) measured += ", " + brief(error / moved) + " times the perturbation";
  return {error, explain(result, edge ? NonFinite() : distance.non_finite, error, limit, measured)};
}

Assessment assess_ratio(const Comparison& result, std::optional<double> learnt_limit) {
  if (result.expectation == Expectation::kReference) return assess_against_cpu(result);
  const double limit =
      result.expectation == Expectation::kIdentical ? 0 : learnt_limit.value_or(ratio_limit(result.call)) - 1;
  const Ratio& ratio = result.measured.ratio;
  // A value and its negative differ by twice their size.
  const double error = ratio.sign_flipped ? std::max(ratio.excess, 2.0) : ratio.excess;
  if (!ratio.sign_flipped && ratio.excess <= limit) return {.error = error};
  Verdict verdict = explain(result, result.measured.distance.non_finite, error, limit,
                            ratio.sign_flipped ? "a value has the other sign"
                                               : "the worst value is off by " + brief(ratio.excess) +
                                                     " of its size (limit " + brief(limit) + ')');
  verdict.sign_flipped = ratio.sign_flipped;
  return {error, std::move(verdict)};
}

double ratio_floor(Stage stage, const Precision& reference) {
  return stage == Stage::kBackward ? kBackwardFloor : std::sqrt(reference.noise);
}

void adjust_limit(LearntLimit& learnt, const Precision& precision, std::span<const double> agreeing,
                  std::span<const double> disagreeing) {
  double& limit = learnt.limit;
  const double sound = agreeing.empty() ? 0 : std::ranges::max(agreeing);
  if (!disagreeing.empty()) {
    const double unsound = std::ranges::min(disagreeing);
    if (unsound <= sound) return;  // the ratio does not tell them apart
    limit = std::min(limit, unsound);
    learnt.frozen = true;
  } else if (!agreeing.empty()) {
    limit = 1 + ((limit - 1) * (sound > limit ? 2 : 0.5));
  }
  limit = std::max(limit, ratio_limit(precision));
}

std::optional<Verdict> assess_reduction(const ReductionLoss& loss, const Precision& precision,
                                        std::int64_t count, double came_in, std::optional<double> tolerance) {
  if (loss.overflowed > 0) {
    return Verdict{.kind = classify({.exceeds_range = true}),
                   .error = HUGE_VAL,
                   .evidence = std::to_string(std::llround(loss.overflowed)) + " of " +
                               std::to_string(count) +
                               " values are finite on this rank and infinite in the sum over the ranks."};
  }
  if (static_cast<double>(count) < kFewValues) return std::nullopt;
  if (const double limit = tolerance.value_or(kAbsorbedShare); loss.absorbed > limit) {
    return Verdict{.kind = classify({.loses_increments = true}),
                   .error = loss.absorbed,
                   .limit = limit,
                   .evidence = brief(100 * loss.absorbed) +
                               "% of what this rank adds lies below the last bit of the sum."};
  }
  const double error = came_in * loss.share_norm / loss.sum_norm;
  const double limit = tolerance.value_or(default_tolerance(precision));
  if (!std::isfinite(error) || error <= std::max(limit, kJump * came_in)) return std::nullopt;
  return Verdict{.kind = classify({.cancels = true}),
                 .error = error,
                 .limit = limit,
                 .evidence = "The ranks' values cancel, which raises this rank's relative error from " +
                             brief(came_in) + " to " + brief(error) + " of the sum."};
}

}  // namespace freebench::rules
