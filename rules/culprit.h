// Names the kind of a finite fault, and the call that is to blame, from the route of its error.
#pragma once

#include "rules/trail.h"

namespace freebench::rules {

/// Without what it has reached.
Cause culprit_on(const Route& route);

/// Where nothing more is known.
Cause rounding_in(const KernelRef& kernel);

/// The kernel's name, which within a composite or in backward differs from the call's.
std::string name_of(const Kernel& kernel);

/// Whether the error is more than one rounding that never grew.
bool is_remarkable(const Route& route);

}  // namespace freebench::rules
