// How large an error is, and from where it matters.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/measures.h"
#include "common/precision.h"
#include "rules/thresholds.h"

namespace freebench::rules {

/// The relative L2 error that one rounding leaves, a little generously: it is 0.42 u on average.
inline double one_rounding(const Precision& precision) { return precision.roundoff / 2; }

/// The same without the generosity, as a root mean square.
inline double typical_rounding(const Precision& precision) { return 0.42 * precision.roundoff; }

/// The relative error that matters: 3.1% in bfloat16, 0.39% in float16, 0.05% above; at most 50%.
inline double default_tolerance(const Precision& precision) {
  return std::clamp(kToleratedRoundings * precision.roundoff, kLeastTolerance, kAllNoise);
}

/// The error from which one parameter's gradient matters, however small it is: 10% in 16 bits, and its square
/// in 32.
inline double far_off(const Precision& precision) {
  if (precision.is_quantized()) return std::max(kFarOff, default_tolerance(precision));
  return precision.roundoff > kFloat32.roundoff ? kFarOff : kFarOff * kFarOff;
}

/// The relative error of the finite values: that of the whole, or an eighth of the worst block's.
inline double finite_error(const Distance& distance) {
  return std::max(distance.relative(), distance.worst_block / kBlockDiscount);
}

/// Whether the exact result is zero, so that both runs give only their own rounding noise. That makes the
/// reference smaller than the error by the ratio of their roundoffs; half of those digits are asked for.
inline bool is_exactly_zero(const Distance& distance, const Precision& actual, const Precision& reference) {
  return reference.roundoff < actual.roundoff &&
         distance.reference < distance.error * std::sqrt(reference.roundoff / actual.roundoff);
}

/// A flip takes one term from a sum and gives it to another, so this share of flips moves the sums by so
/// much.
inline double error_of_flips(double share) { return std::sqrt(2 * share); }

/// By how much the norm of `count` sums of random signs may fall short of its usual size, once in a thousand.
inline double chance_shrinking(std::int64_t count) {
  return std::pow(kChanceOdds, 1 / static_cast<double>(std::max<std::int64_t>(count, 1)));
}

}  // namespace freebench::rules
