#include <ATen/ops/stack.h>

#include <cmath>

#include "compare/chunks.h"
#include "compare/measures.h"
#include "compare/precision.h"

namespace freebench::compare {

Lazy<ReductionLoss> reduction_loss(const at::Tensor& share, const at::Tensor& result, int ranks, double scale,
                                   Readout* readout) {
  const Precision& precision = precision_of(result.scalar_type());
  const at::Tensor totals = result.new_zeros({4}, widest_dtype(result.device()));
  for_each_device_chunk(result, share, [&](const at::Tensor& all, const at::Tensor& own) {
    const at::Tensor size = own.nan_to_num(0, 0, 0).abs_();
    const at::Tensor sum = all.nan_to_num(0, 0, 0).abs_().mul_(scale);
    const at::Tensor lost = size.masked_fill(size.ge(sum.mul(precision.roundoff / 2)), 0);
    const at::Tensor overflowed = all.isinf().logical_and_(size.ge(precision.largest / ranks));
    totals.add_(
        at::stack({overflowed.sum(size.scalar_type()), lost.dot(lost), size.dot(size), sum.dot(sum)}));
  });
  return Readout::fetch<ReductionLoss>(readout, totals, [](std::span<const double> sums) {
    return ReductionLoss{.overflowed = sums[0],
                         .absorbed = sums[2] > 0 ? sums[1] / sums[2] : 0,
                         .share_norm = std::sqrt(sums[2]),
                         .sum_norm = std::sqrt(sums[3])};
  });
}

}  // namespace freebench::compare
