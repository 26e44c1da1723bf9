#include "compare/range.h"

#include <algorithm>

#include "compare/chunks.h"
#include "compare/precision.h"

namespace freebench::compare {

RangeLoss range_loss(const at::Tensor& actual, const at::Tensor& reference, at::ScalarType dtype) {
  const double smallest_normal = precision_of(dtype).smallest_normal;
  RangeLoss loss;
  double all = 0;
  double below = 0;
  for_each_device_chunk(actual, reference, [&](const at::Tensor& a, const at::Tensor& r) {
    const at::Tensor size = r.abs().nan_to_num(0, 0, 0);
    const at::Tensor error2 = a.sub(r).nan_to_num(0, 0, 0).square();
    loss.largest = std::max(loss.largest, size.max().item<double>());
    all += error2.sum().item<double>();
    below += error2.where(size.gt(0).logical_and(size.lt(smallest_normal)), 0).sum().item<double>();
  });
  loss.underflow_share = all > 0 ? below / all : 0;
  return loss;
}

}  // namespace freebench::compare
