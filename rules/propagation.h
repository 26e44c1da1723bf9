// Carries the error state from a kernel's inputs to its result, and notices where an error stops being
// ordinary. docs/method.md states the rules.
#pragma once

#include "rules/observation.h"
#include "rules/pending_findings.h"

namespace freebench::rules {

/// For a floating result. A new cause is added to `pending`.
ErrorState propagate(const Observation& seen, PendingFindings& pending);

/// Whether so few choices differ that the twin takes the program's.
bool are_near_ties(std::int64_t flips);

/// For an integer or boolean result of which `share` differs from its twin.
ErrorState propagate_decision(const KernelRef& kernel, std::span<const ErrorState* const> inputs,
                              double share);

}  // namespace freebench::rules
