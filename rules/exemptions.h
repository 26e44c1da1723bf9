// Why a large relative error may be no alarm.
#pragma once

#include "rules/observation.h"

namespace freebench::rules {

/// A result whose error is far beyond `expected`, that of a sound kernel.
struct Jump {
  const Observation& seen;
  double error;
  double expected;
  const ErrorState* noise;  ///< the worst input that is nearly zero itself, if one is
  bool has_tainted_input;   ///< one that carries a cause
};

/// The name of the rule by which the result is only nearly zero, so that its relative error means nothing.
/// Null if there is none.
const char* exemption_for(const Jump& jump);

// The rules that make a note of a finding. Each stands in its note's advice.
inline constexpr const char* kAskedFor = "the program asked for them";
inline constexpr const char* kScalerSkipped = "the loss scaler skipped this step";
inline constexpr const char* kFromAnotherRank = "it came with the gradients of another rank";
inline constexpr const char* kSurrogate =
    "it looks like a straight-through estimator, a surrogate or a gradient reversal";
inline constexpr const char* kResidual = "it is a residual, whose size the program only measures";
inline constexpr const char* kSubstituted = "the wider result was substituted";
inline constexpr const char* kReachedNothing = "it reached nothing that the program keeps or reads";
inline constexpr const char* kOnlyRead = "it reached neither the loss, a gradient nor a weight";
inline constexpr const char* kNotYet = "nothing has overflowed here yet";
inline constexpr const char* kNotFollowed = "the budget did not let this step be followed to its end";

}  // namespace freebench::rules
