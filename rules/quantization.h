// Tells sound quantisation from a fault. See Note [Twins pass through quantisation].
#pragma once

#include "common/formats.h"
#include "rules/observation.h"

namespace freebench::rules {

struct QuantizerNumbers {
  const Precision* format;  ///< null for integers of an unknown range
  bool truncates;
  /// Of the result from the program's own values before they were rounded and clamped, without any zero
  /// point.
  Distance distance;
  bool is_biased = false;
};

const Precision& format_of(const QuantizerNumbers& numbers);

/// Without its kernel. `study` is null if the tensors are gone.
Quantizer assess_quantizer(const QuantizerNumbers& numbers, const QuantizationStudy* study = nullptr);
/// Whether a finding may come of it, so that a study would pay.
bool is_doubtful(const Quantizer& quantizer);
/// Whether it ranks above another as the cause of a later error.
bool is_worse(const Quantizer& quantizer, const Quantizer& other);

/// The relative error that any use of its format would make on such values.
double format_error(const Quantizer& quantizer);
/// Whether it is unsound, or makes 0 of most values.
bool loses_too_much(const Quantizer& quantizer);

/// For levels that are scaled back along the wrong axis, with this error. The twin does the same.
std::optional<Verdict> assess_axis(double error);

/// If a cause that reaches a quantiser lies in the range of its scale's dtype, that is said.
void blame_scale(Cause& cause);

}  // namespace freebench::rules
