// The kernels of kernels.h again, in ATen operations, for any device. Each reads the device once.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/kernels.h"

namespace freebench::compare {

RatioSums device_ratio(const at::Tensor& actual, const at::Tensor& reference, double floor);
ScaledErrorSums device_scaled_error(const at::Tensor& actual, const at::Tensor& reference);
DistanceSums device_distance(const at::Tensor& actual, const at::Tensor& reference, double tiny);

}  // namespace freebench::compare
