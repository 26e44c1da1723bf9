// Two computations that should agree. Each leaves its verdict, and any finding, in the report.
#pragma once

#include "handlers/agreement/tracer.h"

namespace freebench::handlers {

/// The programs' results have the same shapes. They are run again if their twins differ.
void same(Tracer& tracer, const Tracer::Program& first, const Tracer::Program& second);

struct Isolation {
  Tracer::Program as_given;
  std::vector<Tracer::Program> with_others_changed;  ///< to finite values
  Tracer::Program with_own_changed;
};
void isolated(Tracer& tracer, const Isolation& programs);

}  // namespace freebench::handlers
