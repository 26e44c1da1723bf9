// One result of one kernel, beside its twin.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "compare/measures.h"
#include "intercept/replay.h"
#include "shadow/trace.h"

namespace freebench::shadow {

struct Observation {
  const KernelRef& kernel;
  const intercept::Replay& replay;
  std::span<const at::Tensor> wide;  ///< what the twin ran on, one per operand
  std::span<const Trace* const>
      inputs;  ///< of those operands that have twins and that this result depends on
  const at::Tensor& real;
  const at::Tensor& twin;
  std::size_t index;  ///< among the results
  compare::Distance distance;
  double earlier_norm = 0;  ///< see History
  bool absorbs = false;     ///< it is a turn of a loop, and lost much of its increment
  bool varies = false;      ///< a repeat on the same inputs gave another result
};

}  // namespace freebench::shadow
