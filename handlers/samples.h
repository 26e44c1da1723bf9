// A few of a tensor's values, by which it is followed from step to step.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/readout.h"
#include "rules/absorption.h"

namespace freebench::handlers {

/// Up to 1,024 values, in evenly spread runs; the same positions for any tensor of this shape.
compare::Lazy<rules::Sample> sample_of(const at::Tensor& tensor, compare::Readout* readout = nullptr);
/// A view of those positions.
at::Tensor sampled_part(const at::Tensor& flat);

}  // namespace freebench::handlers
