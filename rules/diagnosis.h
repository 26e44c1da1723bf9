// Finds an error's symptoms, and the call that is to blame. It runs only on a jump, so it may experiment.
#pragma once

#include <optional>

#include "rules/observation.h"

namespace freebench::rules {

/// For a finite result whose error is `error`, where `came_in` was to be expected. `source` is the input that
/// the error mostly comes from, if any has a twin.
Cause diagnose_jump(const Observation& seen, const ErrorState* source, double error, double came_in);

/// For an error that has built up over the iterations of a loop.
Cause diagnose_drift(const Observation& seen, const Loop& loop, double error);

/// For a result with NaNs or infinities, when no input carries a cause for such. Nothing if they are not this
/// call's doing: it was handed them, or `tainted` (an input with a large finite error, or null) pushed it
/// over an edge.
std::optional<Cause> diagnose_non_finite(const Observation& seen, const ErrorState* tainted);

/// Whether the kernel itself is inexact: on the very inputs that it had, a wider run gives another result.
bool is_own_error(const Observation& seen);

/// For choices that the twin could not follow, so that their effect cannot be measured. Nothing if they are
/// too few to leave a gradient far off, or were not made within a module.
std::optional<Cause> diagnose_routing(const ErrorState& choices);

/// For those that the twin has too.
std::optional<Cause> diagnose_shared(const Observation& seen, const InputValues& given);
InputValues input_values_of(const Observation& seen);

}  // namespace freebench::rules
