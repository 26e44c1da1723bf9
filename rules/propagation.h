// Carries the error state from a kernel's inputs to its result. It judges no finite error: see
// Note [Judged at the sinks].
#pragma once

#include "rules/observation.h"
#include "rules/pending_findings.h"

namespace freebench::rules {

/// For a floating result. The cause of a new NaN or infinity is added to `pending`.
ErrorState propagate(const Observation& seen, PendingFindings& pending);

/// Whether so few choices differ that the twin takes the program's.
bool are_near_ties(std::int64_t flips);

/// For an integer or boolean result of which `share` differs from its twin.
ErrorState propagate_decision(const KernelRef& kernel, std::span<const ErrorState* const> inputs,
                              double share);

}  // namespace freebench::rules
