#include "intercept/rules_file.h"

#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>

#include "rules_text.h"

namespace freebench::intercept {
namespace {

struct Entry {
  std::string glob;
  std::vector<std::string> arguments;
};

const Entry* find_entry(const char* rule, const std::string& op) {
  static const auto rules = [] {
    std::map<std::string, std::vector<Entry>, std::less<>> parsed;
    for (const auto& section : YAML::Load(kRulesText)) {
      std::vector<Entry>& entries = parsed[section.first.Scalar()];
      for (const auto& item : section.second) {
        entries.push_back(
            section.second.IsMap()
                ? Entry{.glob = item.first.Scalar(), .arguments = item.second.as<std::vector<std::string>>()}
                : Entry{.glob = item.Scalar()});
      }
    }
    return parsed;
  }();
  const std::vector<Entry>& entries = rules.at(rule);
  const auto found = std::ranges::find_if(entries, [&](const Entry& entry) {
    return fnmatch(entry.glob.c_str(), op.c_str(), FNM_EXTMATCH) == 0;
  });
  return found == entries.end() ? nullptr : &*found;
}

}  // namespace

bool rule_covers(const char* rule, const std::string& op) { return find_entry(rule, op) != nullptr; }

std::vector<std::string> rule_arguments(const char* rule, const std::string& op) {
  const Entry* entry = find_entry(rule, op);
  return entry == nullptr ? std::vector<std::string>{} : entry->arguments;
}

}  // namespace freebench::intercept
