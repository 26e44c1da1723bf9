#include "session/filter.h"

#include <fnmatch.h>

#include <algorithm>

#include "session/spelling.h"

namespace freebench {
namespace {

bool matches(const std::string& glob, const std::string& text) {
  return fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

/// Tries every pattern, since each must learn that it has matched.
template <class Patterns, class Test>
bool mark_matches(Patterns& patterns, const Test& test) {
  bool any = false;
  for (auto& pattern : patterns) {
    if (test(pattern.glob)) any = pattern.matched = true;
  }
  return any;
}

}  // namespace

bool selects(const std::vector<Range>& ranges, std::int64_t value) {
  return ranges.empty() || std::ranges::any_of(ranges, [&](const Range& range) {
           return range.first <= value && value <= range.last;
         });
}

bool matches_module(const std::string& glob, const std::string& path) {
  return matches(glob, path) || matches(glob + ".*", path);
}

bool matches_operator(const std::string& glob, const std::string& op) {
  return matches(glob, op) || matches(glob, op.substr(op.find('.') + 1));
}

Filter::Filter(const Options& options) {
  for (std::string glob : options.ops) {
    if (const std::size_t at = glob.find("::"); at != std::string::npos) glob.replace(at, 2, ".");
    names_calls_ = names_calls_ || glob.find('.') != std::string::npos;
    ops_.push_back({.glob = std::move(glob)});
  }
  for (const std::string& glob : options.modules) modules_.push_back({.glob = glob});
}

bool Filter::selects_operator(const Label& label) {
  if (ops_.empty()) return true;
  const std::scoped_lock lock(mutex_);
  const auto [decision, is_new] = op_decisions_.try_emplace(label.op);
  if (is_new) {
    decision->second =
        mark_matches(ops_, [&](const std::string& glob) { return matches_operator(glob, *label.op); });
  }
  if (!names_calls_) return decision->second;
  const std::string call = label.api();
  const std::string unstaged = call.substr(0, call.rfind('.'));
  const bool names_this_call = mark_matches(ops_, [&](const std::string& glob) {
    return glob.find('.') != std::string::npos &&
           (matches_operator(glob, call) || matches_operator(glob, unstaged));
  });
  return names_this_call || decision->second;
}

bool Filter::selects_module(const Place& place) {
  const std::scoped_lock lock(mutex_);
  const auto [decision, is_new] = place_decisions_.try_emplace(&place);
  if (is_new) {
    decision->second =
        mark_matches(modules_, [&](const std::string& glob) { return matches_module(glob, place.module); });
  }
  return decision->second;
}

std::vector<std::string> Filter::unmatched() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> warnings;
  const auto report = [&](const char* option, const std::vector<Pattern>& patterns,
                          std::vector<std::string> seen) {
    std::ranges::sort(seen);
    for (const Pattern& pattern : patterns) {
      if (pattern.matched) continue;
      warnings.push_back(
          std::string(option) + ": '" + pattern.glob + "' matched nothing that could be checked" +
          (seen.empty() ? "" : "; the nearest that ran is '" + nearest(pattern.glob, seen) + "'"));
    }
  };
  std::vector<std::string> ops;
  for (const auto& [op, selected] : op_decisions_)
    ops.insert(ops.end(), {*op, op->substr(op->find('.') + 1)});
  report("ops", ops_, std::move(ops));
  std::vector<std::string> modules;
  for (const auto& [place, selected] : place_decisions_) {
    if (!place->module.empty()) modules.push_back(place->module);
  }
  report("modules", modules_, std::move(modules));
  return warnings;
}

}  // namespace freebench
