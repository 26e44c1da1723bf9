// Applies a layer to a call.
#pragma once

#include <freebench/layer.h>

#include <span>
#include <vector>

#include "compare/precision.h"
#include "intercept/replay.h"
#include "perturb/layers.h"

namespace freebench::perturb {

/// The arguments of Replay::run. No tensor that the operator writes belongs to the program or to the Replay.
struct Plan {
  std::vector<at::Tensor> tensors;
  intercept::Variation variation;
  c10::SmallVector<Altered, 1> changes;  ///< of inputs that moved a little; without their tensors
};

/// Nothing if the layer finds nothing to alter.
std::optional<Plan> plan(const intercept::Replay& replay, const Layer& layer,
                         const compare::Precision& precision, compare::Readout* readout = nullptr);

/// The coarsest floating dtype among a call's inputs and results; null if there is none.
const compare::Precision* precision_of_call(const intercept::Replay& replay,
                                            std::span<const at::Tensor> results);

}  // namespace freebench::perturb
