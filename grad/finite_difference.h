// Gradients beside central differences in float64. With c the cotangents and f the results, a right gradient
// g has <g, v> = <c, f(x + h v) - f(x - h v)> / 2h along any direction v.
#pragma once

#include "grad/tape.h"
#include "rules/custom_backward.h"

namespace freebench::grad {

/// For one operator: the error of its float64 vjp along one random direction, relative to the terms of either
/// side. Throws Skipped if the call is not smooth or not measurable there.
double gradient_error(const intercept::Replay& replay, std::span<const at::Tensor> cotangents);

/// One call of a Function. Tensors are float64; those of what is no floating tensor are undefined, or have no
/// buffer.
struct TapedCall {
  std::vector<Access> inputs;
  std::vector<Access> outputs;
  std::vector<at::Tensor> cotangents;
  std::vector<at::Tensor> gradients;
  double roundoff = 0;  ///< with which the gradients were computed
};

/// For a hand-written backward, with respect to one input. Throws Skipped.
rules::DirectionalDerivatives derivatives_of(const Tape& tape, const TapedCall& call, std::size_t input);

}  // namespace freebench::grad
