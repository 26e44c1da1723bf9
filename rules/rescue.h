// Decides between the plans of a rescue. Errors are those of the worst output or gradient.
#pragma once

#include <algorithm>
#include <cmath>

#include "rules/thresholds.h"

namespace freebench::rules {

/// The most that may be left of the error `before` and still be taken for ordinary rounding. `tolerance` is
/// always the dtype's own, so that allowances cannot compound.
inline double rescue_allowance(double tolerance, double before) {
  return std::max(tolerance, std::min(before / kRescueGain, kMostAllowance * tolerance));
}

/// For a fault whose error is within the dtype's tolerance: a repair must remove most of that.
inline double tolerance_below(double before) { return before / kMuchWorse; }

/// Whether the next batch, whose error may be much worse, will be within the tolerance too.
inline bool has_headroom(double error, double tolerance) { return kMuchWorse * error <= tolerance; }

/// The error up to which a smaller plan may replace one that leaves `error`.
inline double rescue_aim(double tolerance, double error) {
  return std::min(tolerance, std::max(tolerance / kMuchWorse, kSameError * error));
}

/// Whether a repair has removed a fault, though others may remain.
inline bool is_progress(double before, double after) {
  return std::isfinite(after) && kSameError * kSameError * after < before;
}

inline bool has_margin(double growth) { return growth >= kLeastMargin; }

/// Of one step.
struct Cost {
  double bytes;
  double seconds;
};

/// Bytes decide, since they are the same in every run; unless the clock clearly disagrees.
inline bool is_cheaper(const Cost& cost, const Cost& other) {
  return cost.bytes < (1 - kWorthSaving) * other.bytes && cost.seconds <= kMuchWorse * other.seconds;
}

}  // namespace freebench::rules
