#pragma once

#include <freebench/report.h>

namespace freebench {

/// What a check has not seen or had no room for, although its options ask for it: "2 nested watches", say. A
/// run with any has not been shown sound.
std::vector<std::string> missed_in(const Report& report);

/// Why the errors of a run may be larger than it says.
std::vector<std::string> not_followed_in(const Report& report);

}  // namespace freebench
