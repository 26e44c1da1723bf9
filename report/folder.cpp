// A run's folder: the files of each rank, and their merge.
#include <algorithm>

#include "common/files.h"
#include "common/text.h"
#include "report/fields.h"
#include "report/findings.h"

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
  append(&Report::findings);
  append(&Report::notes);
  append(&Report::apis);
  append(&Report::modules);
  append(&Report::timeline);
  for (const std::string& warning : rank.warnings) {
    if (std::ranges::count(into.warnings, warning) == 0) into.warnings.push_back(warning);
  }
  into.complete = into.complete && rank.complete;
  into.steps = std::max(into.steps, rank.steps);
  into.coverage.seen += rank.coverage.seen;
  into.coverage.checked += rank.coverage.checked;
  into.coverage.twins_dropped += rank.coverage.twins_dropped;
  for (const auto& [reason, count] : rank.coverage.skipped) into.coverage.skipped[reason] += count;
  for (const auto& [what, count] : rank.coverage.unseen) into.coverage.unseen[what] += count;
  if (rank.sampling.spent > into.sampling.spent) into.sampling = rank.sampling;
  for (const auto& [reason, count] : rank.coverage.failed) into.coverage.failed[reason] += count;
}

}  // namespace

void write_tables(const Report& report, const fs::path& folder) {
  write_file(folder / "apis.csv", table_of(report.apis));
  write_file(folder / "modules.csv", table_of(report.modules));
  write_file(folder / "steps.csv", table_of(report.timeline));
}

Report read_report(const fs::path& path) {
  if (!fs::is_directory(path)) return read_report_file(path);
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    const fs::path file = entry.path() / "report.json";
    if (entry.path().filename().string().starts_with("rank") && fs::is_regular_file(file))
      files.push_back(file);
  }
  if (files.empty() || fs::exists(path / "report.json")) return read_report_file(path / "report.json");

  std::vector<Report> ranks;
  ranks.reserve(files.size());
  for (const fs::path& file : files) ranks.push_back(read_report_file(file));
  std::ranges::sort(ranks, {}, &Report::rank);
  Report merged = ranks.front();
  for (std::size_t i = 1; i < ranks.size(); ++i) merge(merged, ranks[i]);
  if (const std::int64_t missing = std::int64_t{ranks.back().rank} + 1 - std::ssize(ranks); missing > 0)
    merged.warnings.push_back(std::to_string(missing) + " of the ranks up to " +
                              std::to_string(ranks.back().rank) + " left no report");
  sort_by_error(merged.findings);
  sort_by_error(merged.notes);
  return merged;
}

}  // namespace freebench
