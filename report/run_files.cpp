#include "report/run_files.h"

#include <algorithm>
#include <array>

#include "common/file_lock.h"
#include "common/files.h"
#include "common/own_files.h"
#include "report/findings.h"

namespace freebench {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kHead = 512;

/// The files beside a report, each with a text that stands near its beginning.
constexpr std::array<std::pair<const char*, const char*>, 4> kCompanions{
    {{"report.html", "<title>freebench"},
     {"apis.csv", "api,stage,dtype,layer,rank,"},
     {"modules.csv", "module,stage,rank,checked,"},
     {"steps.csv", "first_step,last_step,rank,"}}};

bool begins_with(const fs::path& file, std::string_view text) {
  return head_of(file, kHead).find(text) != std::string::npos;
}

bool is_report(const fs::path& file) try {
  return read_report_file(file), true;
} catch (const std::invalid_argument&) {
  return false;
}

}  // namespace

bool is_record(const fs::path& folder) {
  return begins_with(folder / "dump.json", "\"dump_data_dir\"") ||
         begins_with(folder / "debug.json", "\"dump_data_dir\"");
}

std::string reproducers_of(const std::string& ranks) {
  return "rank" + ranks + "-@(+([0-9])-*|step+([0-9])-batch*).@(py|safetensors)";
}

fs::path report_in(const fs::path& folder) { return find_own(folder / "report.json"); }

bool has_report(const fs::path& folder) {
  const fs::path file = report_in(folder);
  return !own_versions(folder / "report.json").empty() || (fs::is_regular_file(file) && is_report(file));
}

bool is_journal(const fs::path& file) {
  return fs::is_regular_file(file) &&
         (fs::is_empty(file) ||
          (head_of(file, kHead).starts_with("{\"format\":") && begins_with(file, "\"handler\":")));
}

fs::path journal_in(const fs::path& folder, bool is_beside_report) {
  for (int number = 0;; ++number) {
    fs::path file = numbered(folder / "journal.jsonl", number);
    std::error_code absent;
    if (!fs::exists(file)) return file;
    // The program may have opened a log of that name, and not have written yet.
    if (fs::is_empty(file, absent)
            ? is_beside_report || has_report(folder) || FileLock(file).is_taken_by_another()
            : is_journal(file))
      return file;
  }
}

void adopt_report(const fs::path& folder) {
  const fs::path report = folder / "report.json";
  if (!fs::is_regular_file(report) || is_in_ledger(report) || !is_report(report)) return;
  adopt(report);
  for (const auto& [name, text] : kCompanions) {
    if (begins_with(folder / name, text)) adopt(folder / name);
  }
}

std::vector<fs::path> files_of_process(const fs::path& root, const std::string& rank) {
  const fs::path folder = rank.empty() ? root : root / ("rank" + rank);
  std::vector<fs::path> paths;
  const auto add = [&](std::vector<fs::path> more) { std::ranges::move(more, std::back_inserter(paths)); };
  adopt_report(folder);
  if (has_report(folder)) {
    const std::string ranks = rank.empty() ? "0" : rank;
    remove_drafts(folder, "@(report|apis|modules|steps).*");
    remove_drafts(root / "reproducers", "rank" + ranks + "-*");
    add(entries_of(root / "reproducers", reproducers_of(ranks)));
    if (const fs::path journal = journal_in(folder); fs::exists(journal)) paths.push_back(journal);
  }
  add(own_versions(folder / "report.json"));
  for (const auto& [name, text] : kCompanions) add(own_versions(folder / name));
  for (const fs::path& step : entries_of(folder / "trace", "step+([0-9]).json.gz")) add(own_versions(step));
  for (const fs::path& step : entries_of(root, "step+([0-9])")) {
    const fs::path of_rank = step / ("rank" + rank);
    remove_drafts(of_rank / "dump_tensor_data");
    add(entries_of(of_rank / "dump_tensor_data",
                   "@(*.@(forward|backward|debug|parameters_grad)*|long_name.*).@(pt|npy)"));
    if (is_record(of_rank)) add(entries_of(of_rank, kRecordFiles));
    for (const fs::path& table : entries_of(of_rank, "free_benchmark?(.+([0-9])).csv")) {
      if (begins_with(table, "rank,pert_mode,")) paths.push_back(table);
    }
  }
  return paths;
}

}  // namespace freebench
