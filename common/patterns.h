// How the options' ranges and globs match.
#pragma once

#include <fnmatch.h>
#include <freebench/options.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace freebench {

/// Whether `ranges` is empty or holds `value`.
inline bool selects(const std::vector<Range>& ranges, std::int64_t value) {
  return ranges.empty() || std::ranges::any_of(ranges, [&](const Range& range) {
           return range.first <= value && value <= range.last;
         });
}

/// The names in a value of `perturb`.
inline std::vector<std::string> split_layers(const std::string& perturb) {
  std::vector<std::string> names;
  std::istringstream text(perturb + ',');
  for (std::string name; std::getline(text, name, ',');) names.push_back(name);
  return names;
}

inline bool matches(const std::string& glob, const std::string& text) {
  return fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

/// A glob that matches this text alone.
inline std::string literal_glob(const std::string& text) {
  std::string glob;
  for (const char letter : text) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) glob += '\\';
    glob += letter;
  }
  return glob;
}

/// Whether a glob matches a module's path, or that of a module around it.
inline bool matches_module(const std::string& glob, const std::string& path) {
  return matches(glob, path) || matches(glob + ".*", path);
}

/// Whether a glob matches "aten.linear", or "linear".
inline bool matches_operator(const std::string& glob, const std::string& op) {
  return matches(glob, op) || matches(glob, op.substr(op.find('.') + 1));
}

/// The user's tolerance for an operator such as "aten.linear".
inline std::optional<double> tolerance_for(const std::vector<Tolerance>& tolerances, const std::string& op) {
  std::optional<double> for_all;
  for (const Tolerance& each : tolerances) {
    if (each.ops == "*") {
      for_all = each.error;
    } else if (matches_operator(each.ops, op)) {
      return each.error;
    }
  }
  return for_all;
}

}  // namespace freebench
