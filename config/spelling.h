// Helps with a mistyped name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace freebench {

/// The candidate with the least edit distance, ignoring case; empty if there are none.
std::string nearest(std::string_view typed, const std::vector<std::string>& candidates);

/// "did you mean 'x'? The choices are a, b, x"
std::string suggest(std::string_view typed, const std::vector<std::string>& candidates);

}  // namespace freebench
