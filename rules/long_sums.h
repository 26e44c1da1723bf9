// Gradients that pile up over many backward passes, in a dtype that has too few digits for so many terms.
#pragma once

#include "rules/sinks.h"

namespace freebench::rules {

/// For the whole gradient after a step's last backward pass. It is at fault, even within its tolerance, if
/// most of its error comes from adding the passes up, and is more than a whole pass's share of it.
std::optional<Cause> diagnose_long_sum(const SinkError& gradient);

}  // namespace freebench::rules
