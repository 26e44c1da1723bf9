#include "report/missed.h"

#include <algorithm>
#include <array>

#include "common/skip.h"

namespace freebench {
namespace {

/// The last two are how programs load their data.
constexpr std::array<std::string_view, 4> kLeftOutByDesign{
    "steps that are filtered", "steps beyond the budget", "child processes", unseen::kOutsideModel};

bool is_missed(const std::string& what) { return std::ranges::count(kLeftOutByDesign, what) == 0; }

}  // namespace

std::vector<std::string> missed_in(const Report& report) {
  const Coverage& coverage = report.coverage;
  std::vector<std::string> missed;
  const auto add = [&](std::int64_t count, const std::string& what) {
    if (count > 0) missed.push_back(what + " (" + std::to_string(count) + ')');
  };
  for (const auto& [what, count] : coverage.unseen) add(is_missed(what) ? count : 0, what);
  std::int64_t failed = 0;
  for (const auto& [reason, count] : coverage.failed) failed += count;
  add(failed, "calls that freebench failed on");
  const auto too_large =
      coverage.skipped.find(std::string(kSkipNames[static_cast<std::size_t>(Skip::kMemoryLimit)]));
  add(too_large != coverage.skipped.end() ? too_large->second : 0, "calls beyond twin_memory");
  add(coverage.twins_dropped, "twins that were dropped for lack of memory");
  return missed;
}

std::vector<std::string> not_followed_in(const Report& report) {
  std::vector<std::string> reasons;
  const auto add = [&](const std::string& what) {
    if (std::ranges::count(reasons, what) == 0) reasons.push_back(what);
  };
  for (const Accuracy& step : report.accuracy) std::ranges::for_each(step.lower_bound, add);
  for (const auto& [what, count] : report.coverage.unseen) {
    // A step's error is known without its blame and its update.
    if (is_missed(what) && what != unseen::kBlame && what != unseen::kUpdates &&
        !what.starts_with("compiled"))
      add(what);
  }
  if (!report.gaps.empty()) add("processes without a whole report");
  return reasons;
}

}  // namespace freebench
