// What a sum over ranks did to one rank's share, as far as that rank can tell by itself.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/readout.h"

namespace freebench::compare {

struct ReductionLoss {
  /// Infinite results whose share was finite, and large enough that so many of its size overflow.
  double overflowed = 0;
  /// The part of the share's sum of squares that lies in values below half a unit in the sum's last place.
  double absorbed = 0;
  double share_norm = 0;
  double sum_norm = 0;  ///< both over the finite values
};

/// The sum is `result` times `scale`.
Later<ReductionLoss> reduction_loss(const at::Tensor& share, const at::Tensor& result, int ranks,
                                    double scale, Readout* readout);

}  // namespace freebench::compare
