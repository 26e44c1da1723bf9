// Helps with a mistyped name.
#pragma once

#include <freebench/export.h>

#include <string>
#include <string_view>
#include <vector>

namespace freebench {

/// At most `count` candidates, by their edit distance, ignoring case.
FREEBENCH_API std::vector<std::string> nearest_names(std::string_view typed,
                                                     std::vector<std::string> candidates, std::size_t count);

/// Empty if there is no candidate.
std::string nearest(std::string_view typed, const std::vector<std::string>& candidates);

/// "did you mean 'x'? The choices are a, b, x"
FREEBENCH_API std::string suggest(std::string_view typed, const std::vector<std::string>& candidates);

}  // namespace freebench
