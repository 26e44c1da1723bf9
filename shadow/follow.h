// Carries a trace from a kernel's inputs to its result, and notices where an error stops being ordinary.
// docs/method.md states the rules.
#pragma once

#include "shadow/observation.h"
#include "shadow/tape.h"

namespace freebench::shadow {

/// For a floating result. A new cause goes on the tape.
Trace follow(const Observation& seen, Tape& tape);

/// For an integer or boolean result of which `share` differs from its twin.
Trace follow_decision(const KernelRef& kernel, std::span<const Trace* const> inputs, double share);

}  // namespace freebench::shadow
