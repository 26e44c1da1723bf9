// Emulates the formats of common/formats.h, on any device.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

#include "common/formats.h"
#include "compare/route.h"

namespace freebench::compare {

/// To nearest with ties to even, in place, for a dense float32 tensor. A quantised format saturates, and the
/// others overflow.
FREEBENCH_API void round_to(const at::Tensor& values, const Precision& format, Route route = default_route());

/// Scaled, rounded and scaled back, in float32. All dimensions but the last count as rows.
FREEBENCH_API at::Tensor quantized(const at::Tensor& tensor, const Scaling& scaling);

/// What is known of one tensor's way into a format.
struct Quantized {
  at::Tensor before;  ///< scaled, but not yet rounded or clamped
  at::Tensor after;
  at::Tensor scale;  ///< by which it was divided; may be undefined
  double low = 0;    ///< the ends of the range
  double high = 0;
};

/// It makes many passes, and waits for a device.
QuantizationStudy study(const Quantized& done, const Precision& format);

/// The error of `levels * restoring`, if that is their own scale, but along another axis than the one that it
/// fits. Else 0. It waits for a device.
double error_of_wrong_axis(const at::Tensor& levels, const at::Tensor& scale, const at::Tensor& restoring);

/// What a change of a tensor does to a number, to first order.
struct Effect {
  double sum = 0;
  /// The expected square of that, if the roundings of different rows are independent.
  double squares = 0;
};
/// `adjoint` is the number's gradient with respect to the tensor.
FREEBENCH_API Effect effect_of(const at::Tensor& change, const at::Tensor& adjoint);

struct Lowered {
  at::Tensor change;     ///< the quantised tensor less the tensor
  double largest = 0;    ///< finite magnitude
  double underflow = 0;  ///< the share of the values that became 0
};
FREEBENCH_API Lowered lower(const at::Tensor& tensor, const Scaling& scaling);

}  // namespace freebench::compare
