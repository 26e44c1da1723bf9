// Which calls the options select.
#pragma once

#include <freebench/options.h>

#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/label.h"

namespace freebench {

/// If the options name a plan: with handler "fix", and the plan's modules and lines as filters.
Options with_plan(Options options);

/// How far a run came.
struct Progress {
  std::optional<int> rank;
  std::int64_t step;  ///< the one that has begun
  std::int64_t steps_ended;
  bool checked_nothing;
};

/// Remembers which patterns have matched. Safe to use from several threads.
class Filter {
 public:
  explicit Filter(const Options& options);

  [[nodiscard]] bool needs_place() const { return !modules_.empty() || !lines_.empty(); }

  /// False if no call of the operator can be selected under its own name.
  bool may_select(const std::string& op);
  bool selects_operator(const Label& label);
  /// Whether a pattern of `ops` names this call of a module.
  bool names_module(const std::string& call);
  bool selects_place(const Place& place);

  /// A warning for each filter that has matched nothing, with the nearest name that did occur.
  [[nodiscard]] std::vector<std::string> unmatched(const Options& options, const Progress& progress) const;

 private:
  struct Pattern {
    std::string glob;
    bool matched = false;
  };

  bool matches_whole(const std::string& op);

  mutable std::mutex mutex_;
  std::vector<Pattern> ops_;
  std::vector<Pattern> modules_;
  std::vector<Pattern> lines_;
  bool names_calls_ = false;  // some pattern may name one call, such as aten.linear.3
  std::unordered_map<const std::string*, bool> op_decisions_;
  std::unordered_map<const Place*, bool> place_decisions_;
  std::set<std::string> aliases_;  // without their counts
};

}  // namespace freebench
