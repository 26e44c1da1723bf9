// What a sum over ranks did to one rank's share, as far as that rank can tell by itself.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/measures.h"
#include "compare/readout.h"

namespace freebench::compare {

/// The sum is `result` times `scale`.
Lazy<ReductionLoss> reduction_loss(const at::Tensor& share, const at::Tensor& result, int ranks, double scale,
                                   Readout* readout);

}  // namespace freebench::compare
