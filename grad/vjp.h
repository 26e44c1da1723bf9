// The gradients of one call, computed apart from the program's graph.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "intercept/replay.h"
#include "perturb/plan.h"

namespace freebench::grad {

/// Runs the call as planned and pulls the cotangents back. Returns one gradient per operand, undefined where
/// the operand needed none or the results do not depend on it. Throws Skipped.
std::vector<at::Tensor> vjp(const intercept::Replay& replay, const perturb::Plan& plan,
                            std::span<const at::Tensor> cotangents);

/// Such as "weight", or "tensors[1]" within a list.
std::string operand_name(const intercept::Replay& replay, std::size_t operand);

}  // namespace freebench::grad
