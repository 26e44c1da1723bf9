// Tries a finding's advice before it is given.
#pragma once

#include "handlers/judge/inquiry.h"

namespace freebench::handlers {

/// Replays the step with these sites one step wider, and if that is not enough, with their modules as wide as
/// the twins. The cause then says what that gains, or loses its advice.
void try_repair(Inquiry& inquiry, const Sink& sink, const rules::Sites& sites, rules::Cause& cause);

}  // namespace freebench::handlers
