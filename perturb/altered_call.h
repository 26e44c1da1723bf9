// Applies a layer to a call.
#pragma once

#include <freebench/layer.h>

#include <span>
#include <vector>

#include "compare/precision.h"
#include "intercept/replay.h"
#include "perturb/checked_call.h"

namespace freebench::perturb {

/// The arguments of Replay::run. No tensor that the operator writes belongs to the program or to the Replay.
struct AlteredCall {
  std::vector<at::Tensor> tensors;
  intercept::Variation variation;
};

/// Also empties the call of an earlier layer's pairs. Throws Skipped if the layer finds nothing to alter.
AlteredCall alter(CheckedCall& checked, const RegisteredLayer& layer, compare::DeferredQueue& queue);

/// A CheckedCall::rerun that pairs the real results with those of the altered call.
void rerun_forward(CheckedCall& checked, const RegisteredLayer& layer, compare::DeferredQueue& queue);

/// The coarsest floating dtype among a call's inputs and results; null if there is none.
const Precision* precision_of_call(const intercept::Replay& replay, std::span<const at::Tensor> results);

}  // namespace freebench::perturb
