// How the options' ranges and globs match.
#pragma once

#include <fnmatch.h>
#include <freebench/options.h>

#include <algorithm>
#include <string>
#include <vector>

namespace freebench {

/// Whether `ranges` is empty or holds `value`.
inline bool selects(const std::vector<Range>& ranges, std::int64_t value) {
  return ranges.empty() || std::ranges::any_of(ranges, [&](const Range& range) {
           return range.first <= value && value <= range.last;
         });
}

inline bool matches(const std::string& glob, const std::string& text) {
  return fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

/// Whether a glob matches a module's path, or that of a module around it.
inline bool matches_module(const std::string& glob, const std::string& path) {
  return matches(glob, path) || matches(glob + ".*", path);
}

/// Whether a glob matches "aten.linear", or "linear".
inline bool matches_operator(const std::string& glob, const std::string& op) {
  return matches(glob, op) || matches(glob, op.substr(op.find('.') + 1));
}

}  // namespace freebench
