// Tells whether two runs compute the same mathematics.
#pragma once

#include <span>
#include <tuple>

#include "rules/tolerance.h"

namespace freebench::rules {

/// One result of two runs.
struct ResultGap {
  Distance of_twins;
  Distance of_programs;
  double own_error = 0;       ///< the norm of the larger of their distances from their twins
  double own_rest_error = 0;  ///< the same without the values that stand apart
};

/// The relative distance within which the twins of one computation lie.
inline double least_mismatch(const Precision& program, const Precision& wide, bool shares_constants) {
  const bool may_have_rounded_constants = !shares_constants && &program != &kFloat64;
  return std::max(std::sqrt(wide.roundoff),
                  may_have_rounded_constants ? kToleratedRoundings * kFloat32.roundoff : 0);
}

struct Gap {
  double of_twins = 0;  ///< relative, in the result where it is largest, like the next
  double of_programs = 0;
  std::size_t result = 0;  ///< that of the twins
  bool is_mismatch = false;
};

/// A result that is zero but for rounding is judged on the scale of the others, and by its own error.
inline Gap gap_of(std::span<const ResultGap> results, const Precision& program, const Precision& wide,
                  double least) {
  double squares = 0;
  double count = 0;
  for (const ResultGap& each : results) {
    const Distance rest = each.of_twins.of_rest();
    squares += rest.reference * rest.reference;
    count += static_cast<double>(rest.count);
  }
  Gap gap;
  const auto include = [&](const ResultGap& each, std::size_t result) {
    const double size =
        std::max(each.of_twins.reference,
                 kNextToNothing * std::sqrt(squares * static_cast<double>(each.of_twins.count) / count));
    const auto relative = [&](const Distance& distance) {
      return mismatches(distance.non_finite) > 0 ? HUGE_VAL : distance.error == 0 ? 0 : distance.error / size;
    };
    gap.of_programs = std::max(gap.of_programs, relative(each.of_programs));
    const double apart = relative(each.of_twins);
    const bool is_noise = std::isfinite(apart) &&
                          each.of_twins.error <= each.own_error * std::sqrt(wide.roundoff / program.roundoff);
    if (!is_noise && apart > gap.of_twins) std::tie(gap.of_twins, gap.result) = std::pair(apart, result);
  };
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto& [of_twins, of_programs, own_error, own_rest_error] = results[i];
    include(results[i], i);
    if (of_twins.rest.count > 0) include({of_twins.of_rest(), of_programs.of_rest(), own_rest_error}, i);
  }
  gap.is_mismatch = gap.of_twins > least;
  return gap;
}

/// Whether values whose adjoints times themselves sum to `effect` can have caused a difference with these
/// squares.
inline bool matters(double effect, double squares) {
  return effect > kNextToNothing * kNextToNothing * squares;
}

/// Whether so many of a result's values have partners in the other run that this is no chance.
inline bool is_paired(std::int64_t paired, std::int64_t sampled) {
  return kJump * static_cast<double>(paired) > static_cast<double>(sampled);
}

/// Whether a run is so far from its own repeat that this may be all of its gap from another.
inline bool explains(const Gap& from_repeat, const Gap& from_other) {
  return from_repeat.is_mismatch && kJump * from_repeat.of_twins >= std::min(from_other.of_twins, 1.0);
}

}  // namespace freebench::rules
