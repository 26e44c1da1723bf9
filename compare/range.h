// Whether a large error comes from the range of a dtype rather than from its precision.
#pragma once

#include <ATen/core/Tensor.h>

namespace freebench::compare {

struct RangeLoss {
  double largest = 0;          ///< the largest finite |reference|
  double underflow_share = 0;  ///< the share of the squared error that lies where |reference| is subnormal
};

/// Against the range of `dtype`. For explaining a finding: it makes several passes.
RangeLoss range_loss(const at::Tensor& actual, const at::Tensor& reference, at::ScalarType dtype);

}  // namespace freebench::compare
