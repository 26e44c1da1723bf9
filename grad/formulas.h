// Stand-ins, written in operators that autograd can differentiate, for backward kernels that it cannot.
#pragma once

#include <span>
#include <vector>

#include "intercept/replay.h"

namespace freebench::grad {

/// Computes a kernel's results from `given`, one tensor for each operand. Call it with grad mode on.
using Formula = std::vector<at::Tensor> (*)(const intercept::Replay& replay,
                                            std::span<const at::Tensor> given);

/// Null if there is none.
Formula formula_for(const Operator& op);

}  // namespace freebench::grad
