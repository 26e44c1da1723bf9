// What readers and writers of findings share.
#pragma once

#include <freebench/report.h>

#include <map>
#include <set>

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

/// Worst first; equal errors keep their order.
inline void sort_by_error(std::vector<Finding>& findings) {
  std::multimap<double, Finding, std::greater<>> by_error;
  for (Finding& finding : findings) by_error.emplace(finding.error, std::move(finding));
  findings.clear();
  for (auto& [error, finding] : by_error) findings.push_back(std::move(finding));
}

}  // namespace freebench
