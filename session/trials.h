// Runs one call a second time, or its vjp twice, and pairs up the results. Both throw Skipped.
#pragma once

#include <optional>
#include <span>

#include "grad/saver.h"
#include "handlers/trial.h"
#include "intercept/replay.h"

namespace freebench {

/// Nothing if the layer finds nothing to alter. The trial refers to the arguments.
std::optional<handlers::Trial> forward_trial(const Label& label, const intercept::Replay& replay,
                                             std::span<const at::Tensor> results, const Layer& layer,
                                             compare::Readout* readout = nullptr);

/// Compares the vjp on the saved inputs with that on the altered ones. The gradients that the program
/// accumulates play no part: they also hold what other operators contributed.
std::optional<handlers::Trial> backward_trial(const grad::SavedCall& call,
                                              std::span<const at::Tensor> cotangents, const Layer& layer,
                                              compare::Readout* readout = nullptr);

}  // namespace freebench
