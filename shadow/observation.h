// One result of one kernel, beside its twin.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "compare/measures.h"
#include "shadow/operands.h"
#include "shadow/trace.h"

namespace freebench::shadow {

/// The tensors of a kernel call that is judged at once.
struct Scene {
  const intercept::Replay& replay;
  std::span<const at::Tensor> wide;  ///< what the twin ran on, one per operand
  const at::Tensor& real;
  const at::Tensor& twin;
};

struct Observation {
  const KernelRef& kernel;
  const Operands& operands;
  std::span<const Trace* const>
      inputs;          ///< of those operands that have twins and that this result depends on
  const Scene* scene;  ///< null in a step that defers
  std::size_t index;   ///< among the results
  at::IntArrayRef shape;
  const compare::Precision& own;   ///< of the result
  const compare::Precision& wide;  ///< of its twin
  const compare::Distance& distance;
  double earlier_norm = 0;  ///< see History
  bool absorbs = false;     ///< it is a turn of a loop, and lost much of its increment
  bool varies = false;      ///< a repeat on the same inputs gave another result
};

}  // namespace freebench::shadow
