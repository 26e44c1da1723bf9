#pragma once

#include <freebench/report.h>

namespace freebench {

/// How wrong the worst step is and where that comes from, in one sentence. Empty if no step was measured.
std::string accuracy_line(const Report& report);

}  // namespace freebench
