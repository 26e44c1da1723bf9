// Why a large error may be no fault. Each makes a note of a finding, and stands in its advice.
#pragma once

namespace freebench::rules {

// For finite errors; rules/sinks.cpp has the table that chooses among these.
inline constexpr const char* kZero =
    "the exact value is zero, so any rounding looks like a large relative error";
inline constexpr const char* kResidual =
    "it is a residual, the difference of two nearly equal results, and the program only measures its size";
inline constexpr const char* kAtFloor =
    "rounding the inputs once changes the result about as much, so no code in this dtype does better";
inline constexpr const char* kNearTies =
    "it comes from near-ties, as in a ReLU or a maximum, which rounding the inputs flips too";
inline constexpr const char* kSpread =
    "only one parameter's gradient is this far off, and no single line causes most of that";
inline constexpr const char* kNoReplay =
    "the step could not be replayed, so it is not known what is ordinary here";

// For NaNs and infinities.
inline constexpr const char* kAskedFor =
    "this call was passed inf or NaN as a constant, as in masked_fill(mask, -inf)";
inline constexpr const char* kScalerSkipped = "the loss scaler skipped this step";
inline constexpr const char* kFromAnotherRank = "it came with the gradients of another rank";
inline constexpr const char* kSubstituted = "the wider result was substituted";
inline constexpr const char* kReachedNothing = "it reached nothing that the program keeps or reads";
inline constexpr const char* kOnlyRead = "it reached neither the loss, a gradient nor a weight";
inline constexpr const char* kNotYet = "nothing has overflowed here yet";

inline constexpr const char* kSurrogate =
    "it looks like a straight-through estimator, a surrogate or a gradient reversal";
inline constexpr const char* kNotFollowed = "the budget did not let this step be followed to its end";

}  // namespace freebench::rules
