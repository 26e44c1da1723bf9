// Judges one result of one call against its reference. docs/verify.md states the rule.
#pragma once

#include "rules/tolerance.h"

namespace freebench::rules {

/// The relative error of a result, beyond what its own dtype must lose: none for an overflow or an underflow
/// that the rounded reference has too. `rounded` is the distance from that.
inline double verified_error(const Distance& exact, const Distance& rounded, const Precision& own) {
  if (mismatches(rounded.non_finite) > 0) return HUGE_VAL;
  // Devices flush what is below the normal range, but for float16.
  const double least =
      &own == &kFloat16 ? kToleratedRoundings * own.roundoff * own.smallest_normal : own.smallest_normal;
  if (rounded.error <= least * std::sqrt(static_cast<double>(rounded.count))) return 0;
  return std::min(finite_error(exact), finite_error(rounded));
}

/// The error from which a result is doubtful. `floor` is how far one rounding of the inputs moves the
/// reference. Without a precision, both are shares of integers that differ.
inline double warning_limit(const Precision* precision, double floor) {
  if (precision == nullptr) return kMuchWorse * kAboveFloor * floor;
  return std::max(default_tolerance(*precision) / kMuchWorse, kAboveFloor * floor);
}

/// And that from which it is wrong.
inline double error_limit(const Precision* precision, double floor) {
  return (precision == nullptr ? 1 : kMuchWorse) * warning_limit(precision, floor);
}

/// Whether `dropped` of `count` values is a likely draw at this rate.
inline bool is_likely_dropout(double dropped, double count, double rate) {
  return std::abs(dropped - (rate * count)) <= kUnlikelyDraw * (std::sqrt(count * rate * (1 - rate)) + 1);
}

}  // namespace freebench::rules
