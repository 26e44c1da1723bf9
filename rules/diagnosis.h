// Names the cause of a NaN or an infinity, at the kernel where it begins. That is rare, so it may experiment.
#pragma once

#include <optional>

#include "rules/observation.h"

namespace freebench::rules {

/// For those that only the program has, when no input carries a cause for such.
Cause diagnose_non_finite(const Observation& seen);

/// For those that the twin has too. Nothing if they are not this call's doing.
std::optional<Cause> diagnose_shared(const Observation& seen, const InputValues& given);
InputValues input_values_of(const Observation& seen);

/// Where an input underflowed, if that is what makes this result wrong.
KernelRef underflow_behind(const Observation& seen);

/// For choices that the twin could not follow, so that their effect cannot be measured. Nothing if they are
/// too few to leave a gradient far off, or were not made within a module.
std::optional<Cause> diagnose_routing(const ErrorState& choices);

}  // namespace freebench::rules
