// Judges a hand-written backward against the slope of its forward.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/precision.h"
#include "rules/verdict.h"

namespace freebench::rules {

/// How the weighted sum of the outputs changes with one argument, along a few directions.
struct DirectionalDerivatives {
  std::string argument;
  std::vector<double> claimed;   ///< by the backward
  std::vector<double> measured;  ///< by central differences
  /// The same over steps of a few percent, if forward makes choices.
  std::vector<double> over_wide_steps;
  double uncertainty = 0;       ///< the norm of what bends and roundings may have put into the two
  bool has_steps = false;       ///< forward rounds its values to integers, or takes their signs
  bool is_identity = false;     ///< forward returns the argument's values
  bool passes_through = false;  ///< backward returns the gradient that it was given
};

/// Nothing if they agree. For a backward that is wrong on purpose, the verdict has an excuse.
std::optional<Verdict> assess_derivatives(const DirectionalDerivatives& derivatives,
                                          const Precision& precision, std::optional<double> tolerance);

}  // namespace freebench::rules
