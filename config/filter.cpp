#include "config/filter.h"

#include <algorithm>
#include <regex>

#include "common/patterns.h"
#include "config/source_lines.h"
#include "config/spelling.h"

namespace freebench {
namespace {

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

Filter::Filter(const Options& options) {
  for (std::string glob : options.ops) {
    if (const std::size_t at = glob.find("::"); at != std::string::npos) glob.replace(at, 2, ".");
    static const std::regex with_count(R"(\.[\d*?[]|[*?].*\.)");
    names_calls_ = names_calls_ || std::regex_search(glob, with_count);
    ops_.push_back({.glob = std::move(glob)});
  }
  for (const std::string& glob : options.modules) modules_.push_back({.glob = glob});
  for (const std::string& text : options.lines) lines_.push_back({.glob = text});
}

bool Filter::matches_whole(const std::string& op) {
  const auto [decision, is_new] = op_decisions_.try_emplace(&op);
  if (is_new)
    decision->second =
        mark_matches(ops_, [&](const std::string& glob) { return matches_operator(glob, op); });
  return decision->second;
}

bool Filter::may_select(const std::string& op) {
  const std::scoped_lock lock(mutex_);
  return ops_.empty() || names_calls_ || matches_whole(op);
}

bool Filter::selects_operator(const Label& label) {
  if (ops_.empty()) return true;
  const std::scoped_lock lock(mutex_);
  if (!label.alias.empty()) {
    aliases_.insert(label.alias.substr(0, label.alias.rfind('.')));
    const std::string call = label.alias + '.' + name_of(label.stage);
    return mark_matches(
        ops_, [&](const std::string& glob) { return matches(glob, call) || matches(glob, label.alias); });
  }
  const bool is_named = matches_whole(*label.op);
  if (!names_calls_) return is_named;
  const std::string call = label.api();
  const std::string unstaged = call.substr(0, call.rfind('.'));
  const bool names_this_call = mark_matches(ops_, [&](const std::string& glob) {
    return glob.find('.') != std::string::npos &&
           (matches_operator(glob, call) || matches_operator(glob, unstaged));
  });
  return names_this_call || is_named;
}

bool Filter::names_module(const std::string& call) {
  const std::scoped_lock lock(mutex_);
  return mark_matches(ops_, [&](const std::string& glob) { return matches(glob, call); });
}

bool Filter::selects_place(const Place& place) {
  const std::scoped_lock lock(mutex_);
  const auto [decision, is_new] = place_decisions_.try_emplace(&place);
  if (is_new) {
    decision->second =
        mark_matches(modules_, [&](const std::string& glob) { return matches_module(glob, place.module); });
    decision->second |=
        mark_matches(lines_, [&](const std::string& text) { return SourceLines(text).holds(place); });
  }
  return decision->second;
}

std::vector<std::string> Filter::unmatched(const Options& options, const Progress& progress) const {
  std::vector<std::string> warnings;
  if (!selects(options.ranks, progress.rank.value_or(0))) {
    if (!progress.rank)
      warnings.emplace_back("ranks: nothing was checked, since this process is in no job and so is rank 0");
    return warnings;
  }
  const auto was_reached = [&](const Range& range) { return range.first <= progress.step; };
  for (const Range& range : options.steps) {
    // The step after the last one that ended has begun, but it may have been empty.
    if (was_reached(range) &&
        !(progress.checked_nothing && range.first == progress.step && progress.steps_ended > 0))
      continue;
    warnings.push_back("steps: " + std::to_string(range.first) +
                       " matched nothing; steps count from 0, and " + std::to_string(progress.steps_ended) +
                       " ended");
  }
  if (!options.steps.empty() && std::ranges::none_of(options.steps, was_reached)) return warnings;

  const std::scoped_lock lock(mutex_);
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
  std::vector<std::string> ops(aliases_.begin(), aliases_.end());
  for (const auto& [op, selected] : op_decisions_)
    ops.insert(ops.end(), {*op, op->substr(op->find('.') + 1)});
  report("ops", ops_, std::move(ops));
  std::vector<std::string> modules;
  for (const auto& [place, selected] : place_decisions_) {
    if (!place->module.empty()) modules.push_back(place->module);
  }
  report("modules", modules_, std::move(modules));
  report("lines", lines_, {});
  return warnings;
}

}  // namespace freebench
