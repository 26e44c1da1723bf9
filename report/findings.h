// What readers and writers of findings share.
#pragma once

#include <freebench/report.h>

#include <cmath>
#include <map>
#include <set>
#include <tuple>

namespace freebench {

/// A report on one line.
std::string to_json_line(const Report& report);

/// The findings at lines that `announced` lacks, for a terminal while the run goes on. It adds them there.
std::string announcement(const Report& report, std::set<std::pair<std::string, int>>& announced);

/// Such as "model.py:12".
std::string shown_line(const std::string& file, int line);

/// One file, as read_report does it.
Report read_report_file(const std::filesystem::path& file);

/// Such as "aten.linear".
inline std::string operator_of(const Finding& finding) {
  return finding.api.substr(0, finding.api.find('.', finding.api.find('.') + 1));
}

/// Findings with the same key have one cause: one operator at one line, which fails in one way.
using FindingKey = std::tuple<std::string, int, std::string, std::string, std::string, std::string, bool>;
FindingKey key_of(const Finding& finding);

/// Leaves the first finding of each key, which takes over the others' modules and counts.
void join_by_cause(std::vector<Finding>& findings);

/// The innermost frame that is in no installed package; null if there is none.
const Frame* users_frame(const std::vector<Frame>& stack);

/// Worst first. Of results that are plainly wrong, those of an earlier step may have caused the later ones.
inline auto precedence_of(const Finding& finding) {
  const bool is_low = finding.severity == "low";
  const bool is_finite = !std::isinf(finding.error);
  const bool is_high = finding.severity == "high";
  return std::tuple(is_low, is_finite, !is_high, is_finite && is_high ? finding.step : 0, -finding.error);
}

/// Equal ones keep their order.
inline void sort_worst_first(std::vector<Finding>& findings) {
  std::multimap<decltype(precedence_of(Finding())), Finding> sorted;
  for (Finding& finding : findings) {
    const auto precedence = precedence_of(finding);
    sorted.emplace(precedence, std::move(finding));
  }
  findings.clear();
  for (auto& [precedence, finding] : sorted) findings.push_back(std::move(finding));
}

}  // namespace freebench
