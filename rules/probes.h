// Judges the extra runs, on a sample of calls, that find the faults which a twin shares with the program.
#pragma once

#include <optional>

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"
#include "rules/verdict.h"

namespace freebench::rules {

/// For a repeat on the same inputs, which differs by `variation`. Atomic additions may round otherwise each
/// time.
inline std::optional<Verdict> assess_repeat(double variation, const Precision& precision,
                                            std::optional<double> tolerance, bool adds_in_any_order = false) {
  const double limit = tolerance.value_or(
      adds_in_any_order ? default_tolerance(precision) : std::max(one_rounding(precision), kLeastVariation));
  if (variation <= limit) return std::nullopt;
  return Verdict{
      .kind = classify({.varies = true}),
      .error = variation,
      .limit = limit,
      .evidence = "A repeat on the same inputs and random state differs by " + brief(variation) + '.'};
}

/// Whether a few roundings of the inputs have moved the twin so far that the moved one is as good a twin.
inline bool is_moved_by_noise(const Distance& moved, bool may_amplify) {
  return moved.reference > 0 && moved.relative() > kLeastTolerance * chance_shrinking(moved.count) &&
         mismatches(moved.non_finite) == 0 && (may_amplify || moved.relative() < kDiscontinuity);
}

/// Whether a central difference, whose terms have the norm `size`, can show that a gradient is `gap` off.
/// `bend` is the norm of the second differences, and `rounding` what float64 itself leaves.
inline bool is_smooth(double gap, double size, double bend, double rounding) {
  return size > 0 && kSmoothness * bend <= size && gap > kSmoothness * (bend + rounding);
}

/// For a float64 gradient that is off its finite difference by `error`.
inline std::optional<Verdict> assess_gradient(double error, const Precision& precision,
                                              std::optional<double> tolerance) {
  const double limit = tolerance.value_or(std::max(default_tolerance(precision), kLeastGradientError));
  if (error <= limit) return std::nullopt;
  return Verdict{.kind = classify({.is_own = true}),
                 .error = error,
                 .limit = limit,
                 .evidence = "Even in float64, its gradient is " + relative_size(error) +
                             " off the finite difference of its result.",
                 .reached = {"gradient"},
                 .is_shared = true};
}

/// For a uniform random number that was compared with a chance `draws` times.
inline std::optional<Verdict> assess_chance(double chance, std::int64_t happened, std::int64_t draws,
                                            const Precision& precision) {
  chance = std::clamp(chance, 0.0, 1.0);
  const double rate = static_cast<double>(happened) / static_cast<double>(draws);
  const double rarer = std::min(chance, 1 - chance);
  const double spread =
      std::sqrt(std::max(rarer * static_cast<double>(draws), 1.0)) / static_cast<double>(draws);
  const double excess = std::abs(rate - chance);
  if (rarer == 0 || !(excess > (default_tolerance(precision) * rarer) + (kJump * spread)))
    return std::nullopt;
  return Verdict{.error = excess / rarer,
                 .limit = default_tolerance(precision),
                 .evidence = "A uniform random number in " + std::string(precision.name) +
                             " is too coarse: an event of probability " + brief(chance) +
                             " happened with a frequency of " + brief(rate) + " in " + std::to_string(draws) +
                             " draws."};
}

}  // namespace freebench::rules
