// Whether a large error comes from the range of a dtype rather than from its precision.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/measures.h"

namespace freebench::compare {

/// Whether most of the squared error lies where the reference is below the normal range of actual's dtype. If
/// the tensors are undefined, whether most of the values do. For explaining a finding: it makes several
/// passes.
bool is_mostly_underflow(const Distance& distance, const at::Tensor& actual, const at::Tensor& reference);

}  // namespace freebench::compare
