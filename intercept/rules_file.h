// Looks an operator up in rules.yaml.
#pragma once

#include <string>
#include <vector>

namespace freebench::intercept {

/// Whether the list `rule` covers an operator such as "aten::add".
bool rule_covers(const char* rule, const std::string& op);

/// The argument names that the map `rule` gives for the operator.
std::vector<std::string> rule_arguments(const char* rule, const std::string& op);

}  // namespace freebench::intercept
