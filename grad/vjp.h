// The gradients of one call, computed apart from the program's graph.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <vector>

#include "intercept/replay.h"
#include "perturb/altered_call.h"

namespace freebench::grad {

/// Runs the call as it was altered and pulls the cotangents back. Returns one gradient per operand, undefined
/// where the operand needed none or the results do not depend on it. Throws Skipped.
std::vector<at::Tensor> vjp(const intercept::Replay& replay, const perturb::AlteredCall& altered,
                            std::span<const at::Tensor> cotangents);

/// The same, with `formula` standing in for the call.
std::vector<at::Tensor> vjp(const intercept::Replay& replay, std::vector<at::Tensor> tensors,
                            std::span<const at::Tensor> cotangents,
                            c10::function_ref<std::vector<at::Tensor>(std::span<const at::Tensor>)> formula);

/// A CheckedCall::rerun that pairs the vjp on the saved inputs with that on the altered ones. The gradients
/// that the program accumulates play no part: they also hold what other operators contributed.
void rerun_vjp(perturb::CheckedCall& checked, const perturb::RegisteredLayer& layer,
               compare::DeferredQueue& queue);

}  // namespace freebench::grad
