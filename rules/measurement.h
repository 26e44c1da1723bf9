// From the distance of one result to its entry in the statistics.
#pragma once

#include <optional>

#include "rules/tolerance.h"

namespace freebench {

/// What one checked call measured. The fields are those of ApiTotals.
struct Measurement {
  double error = 0;
  std::optional<double> own_error;  ///< without what its inputs brought, if that was measured
  double amplification = 0;
  double bias = 0;
  double overflow = 0;
  double underflow = 0;
  std::string_view dtype;  ///< static text
  double roundoff = 0;
  double moved = 0;  ///< what a substitution changes
  bool is_substituted = false;

  /// Takes in another result of the same call.
  [[nodiscard]] Measurement substituted(bool is) const {
    Measurement copy = *this;
    copy.is_substituted = is;
    return copy;
  }

  void include(const Measurement& other) {
    if (other.error >= error) bias = other.bias;
    error = std::max(error, other.error);
    own_error = std::max(own_error, other.own_error);
    amplification = std::max(amplification, other.amplification);
    overflow = std::max(overflow, other.overflow);
    underflow = std::max(underflow, other.underflow);
    moved = std::max(moved, other.moved);
    is_substituted = is_substituted || other.is_substituted;
    if (other.roundoff <= roundoff) return;
    dtype = other.dtype;
    roundoff = other.roundoff;
  }

  /// Whether the call came near to a finding, so that a budget should return to it.
  [[nodiscard]] bool is_suspect() const {
    return overflow > rules::kNearOverflow ||
           (amplification > rules::kAboveFloor && error > rules::kAboveFloor * roundoff &&
            error > rules::kLeastTolerance / 2);
  }
};

/// `came_in` is the error or the perturbation of the inputs; `own` is the result's dtype, `call` the call's.
inline Measurement measurement_of(const Distance& distance, double error, double came_in,
                                  const Precision& own, const Precision& call) {
  const double size2 = distance.reference * distance.reference;
  return {.error = error,
          .own_error = error,
          .amplification = error / std::max(came_in, rules::one_rounding(call)),
          .bias = size2 > 0 && std::isfinite(size2) ? distance.along / size2 : 0,
          .overflow = distance.non_finite.infinite > 0 ? 1 : std::min(1.0, distance.largest / own.largest),
          .underflow = static_cast<double>(distance.subnormal) /
                       static_cast<double>(std::max<std::int64_t>(distance.count, 1)),
          .dtype = call.name,
          .roundoff = call.roundoff,
          .moved = mismatches(distance.non_finite) > 0 ? HUGE_VAL : distance.relative()};
}

}  // namespace freebench
