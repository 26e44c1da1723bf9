// A hand-written backward's gradients beside central differences of its forward.
#pragma once

#include "grad/forward_tape.h"
#include "rules/custom_backward.h"

namespace freebench::grad {

/// One call of a Function. Tensors are float64; those of what is no floating tensor are missing or undefined.
struct TapedCall {
  std::vector<std::optional<ForwardTape::View>> inputs;
  std::vector<std::optional<ForwardTape::View>> outputs;
  std::vector<at::Tensor> cotangents;
  std::vector<at::Tensor> gradients;
  double roundoff = 0;  ///< with which the gradients were computed
};

/// Along the real cotangents. Throws Skipped.
rules::Slopes slopes_of(const ForwardTape& tape, const TapedCall& call, std::size_t input);

}  // namespace freebench::grad
