// A run's folder: the files of each process, and their merge.
#include <algorithm>
#include <cmath>
#include <set>

#include "common/file_lock.h"
#include "common/files.h"
#include "common/own_files.h"
#include "common/text.h"
#include "report/fields.h"
#include "report/findings.h"
#include "report/run_files.h"
#include "rules/excuses.h"
#include "rules/verdict.h"

namespace freebench {
namespace {

namespace fs = std::filesystem;

template <class Record>
std::string table_of(const std::vector<Record>& records) {
  std::vector<std::string> cells;
  const Record example;
  for_each_field(example, [&](const char* name, const auto& /*field*/) { cells.emplace_back(name); });
  std::string table = std::string(kByteOrderMark) + csv_line(cells);
  for (const Record& record : records) {
    cells.clear();
    for_each_field(record, [&]<class T>(const char* /*name*/, const T& field) {
      if constexpr (std::is_same_v<T, std::string>) {
        cells.push_back(as_text(field));
      } else {
        cells.push_back(std::is_floating_point_v<T> ? python_float(static_cast<double>(field))
                                                    : std::to_string(field));
      }
    });
    table += csv_line(cells);
  }
  return table;
}

void merge(Report& into, const Report& rank) {
  const auto append = [&](auto member) {
    (into.*member).insert((into.*member).end(), (rank.*member).begin(), (rank.*member).end());
  };
  into.headline.clear();
  append(&Report::findings);
  append(&Report::notes);
  append(&Report::apis);
  append(&Report::modules);
  append(&Report::timeline);
  append(&Report::accuracy);
  if (into.limits.empty()) into.limits = rank.limits;
  for (const std::string& warning : rank.warnings) {
    if (std::ranges::count(into.warnings, warning) == 0) into.warnings.push_back(warning);
  }
  into.complete = into.complete && rank.complete;
  if (into.dtype.empty()) into.dtype = rank.dtype;
  into.local_ranks = std::max(into.local_ranks, rank.local_ranks);
  into.steps = std::max(into.steps, rank.steps);
  into.coverage.seen += rank.coverage.seen;
  into.coverage.checked += rank.coverage.checked;
  into.coverage.scanned += rank.coverage.scanned;
  into.coverage.twins_dropped += rank.coverage.twins_dropped;
  for (const auto& [reason, count] : rank.coverage.skipped) into.coverage.skipped[reason] += count;
  for (const auto& [what, count] : rank.coverage.unseen) into.coverage.unseen[what] += count;
  if (rank.sampling.spent >= into.sampling.spent) into.sampling = rank.sampling;
  const auto gravity = [](const Harm& harm) {
    return std::tuple(harm.steps > 0, harm.verdict == "harmful", harm.verdict == "unknown", harm.cost);
  };
  if (gravity(rank.harm) > gravity(into.harm)) into.harm = rank.harm;
  const auto total = [](const MemoryUse& use) { return use.on_device + use.on_host + use.on_disk; };
  if (total(rank.memory) > total(into.memory)) into.memory = rank.memory;
  for (const auto& [reason, count] : rank.coverage.failed) into.coverage.failed[reason] += count;
}

/// The folders within `out` that hold the report of one process of several.
inline constexpr const char* kProcessFolders = "@(main|rank+([0-9])|process+([0-9]))";

struct Process {
  std::string folder;
  Report report;

  [[nodiscard]] bool is_rank() const { return folder.find("rank") != std::string::npos; }
};

/// A process that began without a rank may have taken one since.
std::vector<fs::path> process_folders(const fs::path& path) {
  std::vector<fs::path> found = entries_of(path, kProcessFolders);
  for (const fs::path& each : entries_of(path, "process+([0-9])"))
    std::ranges::move(entries_of(each, "rank+([0-9])"), std::back_inserter(found));
  return found;
}

/// One that is damaged counts, so that it is refused. A file of the user's own does not.
bool is_report_of_process(const fs::path& folder) {
  return has_report(folder) || head_of(report_in(folder), 64).find("\"format\":") != std::string::npos;
}

/// The report that lies in the folder itself counts as that of "main", unless it is an earlier merge.
std::vector<Process> processes_in(const fs::path& path) {
  std::vector<Process> found;
  for (const fs::path& each : process_folders(path)) {
    if (is_report_of_process(each))
      found.push_back({each.lexically_relative(path), read_report_file(report_in(each))});
  }
  if (!found.empty() && has_report(path)) {
    if (Report own = read_report_file(report_in(path)); own.merged.empty())
      found.push_back({"main", std::move(own)});
  }
  std::ranges::sort(found, {}, [](const Process& each) {
    return std::tuple(!each.is_rank(), each.report.rank, each.folder);
  });
  return found;
}

/// The earliest NaN comes first, whatever its rank. One that was received, and that no rank has made, is a
/// finding.
void order_non_finite(Report& merged) {
  const auto is_non_finite = [](const Finding& each) { return std::isinf(each.error); };
  const auto received = std::ranges::find_if(merged.notes, [](const Finding& each) {
    return each.layer == kScanLayer && each.advice.find(rules::kFromAnotherRank) != std::string::npos;
  });
  if (received != merged.notes.end() && merged.complete &&
      std::ranges::none_of(merged.findings, is_non_finite)) {
    Finding& finding = merged.findings.emplace_back(*received);
    finding.severity = severity_of(finding.error);
    finding.advice =
        "No rank that was scanned made it: scan them all, or else it is the sum over the ranks that "
        "overflows.";
    merged.notes.erase(received);
  }
  std::multimap<std::int64_t, Finding> by_step;
  for (Finding& each : merged.findings) by_step.emplace(is_non_finite(each) ? each.step : 0, std::move(each));
  merged.findings.clear();
  for (auto& [step, finding] : by_step) merged.findings.push_back(std::move(finding));
}

Report merge(std::vector<Process> processes) {
  Report merged{
      .complete = true, .handler = processes.front().report.handler, .rank = processes.front().report.rank};
  const bool any_checked =
      std::ranges::any_of(processes, [](const Process& each) { return each.report.coverage.checked > 0; });
  std::set<int> ranks;
  for (Process& process : processes) {
    auto& [folder, report] = process;
    for (Finding& finding : report.findings) {
      for (std::string* path : {&finding.reproducer, &finding.batch}) {
        if (folder.starts_with("process") && !path->empty())
          path->insert(0, folder.substr(0, folder.find('/')) + '/');
      }
    }
    if (process.is_rank()) ranks.insert(report.rank);
    // A process that only starts the others has filters that match nothing.
    if (any_checked && report.coverage.checked == 0 && !process.is_rank()) report.warnings.clear();
    if (!report.complete) merged.gaps.push_back(folder + " has not ended its report");
    merge(merged, report);
    merged.merged.push_back(folder);
  }
  // The ranks of one machine are consecutive.
  const std::int64_t span =
      ranks.empty() ? 0 : std::int64_t{*ranks.rbegin()} + 1 - (merged.local_ranks > 0 ? *ranks.begin() : 0);
  const std::int64_t expected = ranks.empty() ? 0 : std::max<std::int64_t>(span, merged.local_ranks);
  if (expected > std::ssize(ranks)) {
    merged.gaps.insert(merged.gaps.begin(), std::to_string(expected - std::ssize(ranks)) + " of the " +
                                                std::to_string(expected) + " ranks left no report");
    merged.warnings.push_back(merged.gaps.front());
  }
  order_non_finite(merged);
  sort_worst_first(merged.findings);
  sort_worst_first(merged.notes);
  return merged;
}

/// Returns false if its process is still running.
bool apply_journal(const fs::path& folder, std::chrono::steady_clock::time_point deadline) {
  const auto left =
      std::chrono::duration_cast<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  const fs::path journal = journal_in(folder);
  if (FileLock(journal, static_cast<int>(left.count())).is_taken_by_another()) return false;
  adopt_report(folder);
  if (fs::exists(journal) && has_report(folder)) {
    write_own(folder / "report.json", to_json(read_report_file(report_in(folder))));
    fs::remove(journal);
  }
  return true;
}

}  // namespace

void write_tables(const Report& report, const fs::path& folder) {
  write_own(folder / "apis.csv", table_of(report.apis));
  write_own(folder / "modules.csv", table_of(report.modules));
  write_own(folder / "steps.csv", table_of(report.timeline));
}

Report read_report(const fs::path& path) {
  if (!fs::is_directory(path)) return read_report_file(path);
  std::vector<Process> processes = processes_in(path);
  return processes.empty() ? read_report_file(report_in(path)) : merge(std::move(processes));
}

void update_reports(const fs::path& folder, double seconds) {
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::milliseconds(std::llround(1000 * seconds));
  const std::vector<fs::path> others = process_folders(folder);
  for (const fs::path& each : others) apply_journal(each, deadline);
  if (!apply_journal(folder, deadline) || others.empty()) return;
  const Report merged = read_report(folder);
  if (merged.merged.empty()) return;
  if (has_report(folder) && read_report_file(report_in(folder)).merged.empty()) {
    write_own(folder / "main" / "report.json", to_json(read_report_file(report_in(folder))));
  }
  write_own(folder / "report.json", to_json(merged));
}

}  // namespace freebench
