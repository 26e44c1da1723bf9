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

/// Without its kernel and its cause. `study` is null if the tensors are gone.
Quantizer assess_quantizer(const QuantizerNumbers& numbers, const QuantizationStudy* study = nullptr);
/// Whether a finding may come of it, so that a study would pay.
bool is_doubtful(const Quantizer& quantizer);
/// Whether it ranks above another as the cause of a later error.
bool is_worse(const Quantizer& quantizer, const Quantizer& other);

/// Whether a kernel has magnified what the quantiser lost. `came_in` is the ordinary error of its inputs.
bool magnifies(const Quantizer& quantizer, double came_in, double error);

/// Of the error in what an unsound quantiser's result reaches.
double quantizer_tolerance(double ordinary);

/// For the kernel that `seen` is of: the quantiser itself, or one that raised its error from `came_in`.
Cause diagnose_quantizer(const Observation& seen, const Quantizer& quantizer, double error, double came_in);

/// For levels that are scaled back along the wrong axis, with this error. The twin does the same.
std::optional<Verdict> assess_axis(double error);

/// If a cause that reaches a quantiser lies in the range of its scale's dtype, that is said.
void blame_scale(Cause& cause);

}  // namespace freebench::rules
