// The kinds of fault. rules/kinds.cpp chooses among them.
#pragma once

#include <array>
#include <cstdint>

namespace freebench {

enum class Kind : std::uint8_t {
  kOverflow,
  kUnderflow,
  kNan,
  kCancellation,
  kAbsorption,
  kRounding,
  kIllConditioned,
  kInaccurateKernel,
  kNondeterministic,
  kCompiler,
  kWrongGradient,
  kQuantization,
  kMismatch,
  kLeak,
};

inline constexpr std::array kKindNames{"overflow",
                                       "underflow",
                                       "nan",
                                       "cancellation",
                                       "absorption",
                                       "rounding",
                                       "ill_conditioned",
                                       "inaccurate_kernel",
                                       "nondeterministic",
                                       "compiler",
                                       "wrong_gradient",
                                       "quantization",
                                       "mismatch",
                                       "leak"};

inline const char* name_of(Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

}  // namespace freebench
