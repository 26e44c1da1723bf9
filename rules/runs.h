// Judges one whole run against another: for a rescue, a gate, a comparison of records or the gradient
// monitor.
#pragma once

#include <optional>

#include "rules/tolerance.h"

namespace freebench::rules {

/// The distance from the wide step that ordinary rounding stays within.
inline double step_tolerance(const Precision& precision) {
  return kStepTolerances * default_tolerance(precision);
}

/// Whether a gradient is zero but for rounding, like that of a bias before a norm. `typical` is the root mean
/// square of all gradients.
inline bool is_next_to_nothing(const Distance& gradient, double typical) {
  return gradient.reference < kNextToNothing * typical * std::sqrt(static_cast<double>(gradient.count));
}

/// Whether one parameter's gradient matters by itself. One that underflows does however small it is.
inline bool is_far_off(const Distance& gradient, double typical, const Precision& precision) {
  return gradient.relative() > far_off(precision) &&
         (gradient.subnormal > 0 || !is_next_to_nothing(gradient, typical));
}

/// Whether one way to compute a result is far less accurate than another.
inline bool is_jump(double before, double after) {
  return after > std::max(kJump * before, kLeastTolerance / (2 * kJump));
}

inline bool is_much_worse(double before, double after) { return after > kMuchWorse * before; }
inline bool is_summing_error(double error) { return error <= kSummingError; }

/// The magnitude from which values are taken for a mask of the dtype's lowest number.
inline double least_mask(const Precision& precision) { return std::min(precision.largest / 2, kMaskFrom); }

inline bool tensors_differ(double cosine, double worst_absolute_error) {
  return (cosine < kGoodCosine && worst_absolute_error > kSmallAbsoluteError) || cosine < kLeastCosine ||
         worst_absolute_error > kLargestAbsoluteError;
}

/// Whether an error between two records is new, where `largest` is the largest before it.
inline bool is_new_divergence(double error, double largest, const Precision& precision) {
  return error > std::max(std::min(default_tolerance(precision), kLeastDivergence * precision.roundoff),
                          kJump * largest);
}

/// For the share of gradient signs on which two runs agree in a step, and that of the step before.
inline bool is_suspect_step(double agreement, std::optional<double> previous) {
  return agreement < (previous ? *previous - kLargestAgreementFall : kLeastSignAgreement);
}

}  // namespace freebench::rules
