// Why a large error may be no alarm. Each makes a note of a finding, and stands in its advice.
#pragma once

namespace freebench::rules {

// For finite errors; rules/sinks.cpp has the table that chooses among these.
inline constexpr const char* kZero = "it is zero in exact arithmetic, so all of it is rounding";
inline constexpr const char* kResidual = "it is a residual, whose size the program only measures";
inline constexpr const char* kAtFloor = "one rounding of the inputs moves it about as far";
inline constexpr const char* kNearTies =
    "it comes from near-ties, which a few roundings of the inputs flip too";
inline constexpr const char* kSpread = "it is one gradient of many, and no line has most of its error";
inline constexpr const char* kNoReplay =
    "the step could not be replayed, so it is not known what is ordinary here";

// For NaNs and infinities.
inline constexpr const char* kAskedFor = "the program asked for them";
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
