// From the distance of one result to its entry in the statistics.
#pragma once

#include "compare/tolerance.h"
#include "report/statistics.h"

namespace freebench {

/// `came_in` is the error or the perturbation of the inputs; `own` is the result's dtype, `call` the call's.
inline Measurement measurement_of(const compare::Distance& distance, double error, double came_in,
                                  const compare::Precision& own, const compare::Precision& call) {
  const double size2 = distance.reference * distance.reference;
  return {.error = error,
          .amplification = error / std::max(came_in, compare::one_rounding(call)),
          .bias = size2 > 0 && std::isfinite(size2) ? distance.along / size2 : 0,
          .overflow = distance.non_finite.infinite > 0 ? 1 : std::min(1.0, distance.largest / own.largest),
          .underflow = static_cast<double>(distance.subnormal) /
                       static_cast<double>(std::max<std::int64_t>(distance.count, 1)),
          .dtype = call.name,
          .roundoff = call.roundoff};
}

}  // namespace freebench
