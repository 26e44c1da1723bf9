#include "report/output_folder.h"

#include "common/files.h"
#include "common/own_files.h"
#include "report/earlier_runs.h"
#include "report/findings.h"
#include "report/run_files.h"

namespace freebench {
namespace {

namespace fs = std::filesystem;

const fs::file_time_type kProcessStart = fs::file_time_type::clock::now();

/// `rank` is its number, or empty for a process in no job.
fs::path folder_for(const fs::path& root, const std::string& rank) {
  return rank.empty() ? root : root / ("rank" + rank);
}

std::string text_of(std::optional<int> rank) { return rank ? std::to_string(*rank) : ""; }

bool is_in_use(const fs::path& folder) { return FileLock(journal_in(folder)).is_taken_by_another(); }

void add_files_of(const fs::path& root, const std::string& rank, std::vector<fs::path>& paths) {
  std::ranges::move(files_of_process(root, rank), std::back_inserter(paths));
}

bool is_earlier(const fs::path& folder, const std::string& rank) {
  std::error_code absent;
  const fs::file_time_type written = fs::last_write_time(report_in(folder), absent);
  return !absent && (rank.empty() || written < kProcessStart) && !is_in_use(folder);
}

void add_earlier_ranks(const fs::path& root, const std::string& rank, std::vector<fs::path>& paths) {
  for (const fs::path& other : entries_of(root, "rank+([0-9])")) {
    if (is_earlier(other, rank)) add_files_of(root, other.filename().string().substr(4), paths);
  }
}

/// The ranks of a job start at different times, so a rank touches another's files only if it has found its
/// own from an earlier run, and the other's are older than this process.
void set_earlier_runs_aside(const fs::path& root, const std::string& rank) {
  std::vector<fs::path> paths;
  add_files_of(root, rank, paths);
  if (rank.empty() || !paths.empty()) add_earlier_ranks(root, rank, paths);
  if (!rank.empty() && !is_in_use(root)) add_files_of(root, "", paths);  // one process's, or a merge
  if (!paths.empty() || rank.empty()) {
    for (const fs::path& other : entries_of(root, "@(main|process+([0-9]))")) {
      if (rank.empty() || is_earlier(other, rank)) add_files_of(other, "", paths);
      add_earlier_ranks(other, rank, paths);
    }
  }
  std::ranges::sort(paths);
  paths.erase(std::ranges::unique(paths).begin(), paths.end());
  set_aside(root, paths, /*may_join=*/!rank.empty() && !has_report(root));
}

/// Call it with the lock on `out`.
fs::path free_root(const fs::path& out, const std::string& rank, bool is_prepared) {
  fs::path root = out;
  for (int number = 1; is_in_use(folder_for(root, rank)); ++number)
    root = out / ("concurrent" + std::to_string(number));
  if (!is_prepared || root != out) set_earlier_runs_aside(root, rank);
  return root;
}

}  // namespace

fs::path prepare_out(const fs::path& out, std::optional<int> rank) {
  const fs::path folder = prepare_folder(out);
  const FileLock turn(folder, kLockTimeout);
  return free_root(folder, text_of(rank), /*is_prepared=*/false);
}

OutputFolder::OutputFolder(const fs::path& out, ReportBuilder& builder)
    : given_(out), out_(prepare_folder(out)), root_(out_), builder_(builder) {}

std::optional<int> OutputFolder::rank() const {
  const std::scoped_lock lock(mutex_);
  return rank_;
}

fs::path OutputFolder::root() const {
  const std::scoped_lock lock(mutex_);
  return root_;
}

fs::path OutputFolder::folder() const {
  const std::scoped_lock lock(mutex_);
  return folder_for(root_, text_of(rank_));
}

fs::path OutputFolder::folder_of_step(std::int64_t step) const {
  const std::scoped_lock lock(mutex_);
  return root_ / ("step" + std::to_string(step)) / ("rank" + text_of(rank_));
}

void OutputFolder::claim(std::optional<int> rank, bool is_prepared) {
  expire();
  try_writing([&] {
    const std::scoped_lock lock(mutex_);
    const std::optional<int> before = std::exchange(rank_, rank);
    const FileLock turn(out_, kLockTimeout);
    if (claim_) {
      is_prepared = true;  // what lies there by now is this run's own
      if (is_journal(journal_file_)) fs::remove(journal_file_);
      remove_own(folder_for(root_, text_of(before)) / "report.json");
      std::error_code not_empty;
      if (root_ != out_) fs::remove(root_, not_empty);
    }
    claim_.reset();
    root_ = free_root(out_, text_of(rank), is_prepared);
    journal_file_ = journal_in(folder_for(root_, text_of(rank)));
    fs::create_directories(journal_file_.parent_path());
    journal_ = std::ofstream(journal_file_, std::ios::binary | std::ios::app);
    fs::resize_file(journal_file_, 0);
    claim_.emplace(journal_file_);
  });
}

std::string OutputFolder::shown_report() const {
  return given_ / report_in(folder()).lexically_relative(out_);
}

bool OutputFolder::is_stale() const {
  return builder_.site_changes() != saved_sites_ || std::chrono::steady_clock::now() >= next_save_;
}

bool OutputFolder::save(const Report& report) {
  next_save_ = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  saved_sites_ = builder_.site_changes();
  const fs::path target = folder();
  const bool saved = try_writing([&] {
    write_own(target / "report.json", to_json(report));
    if (report.complete || !is_journal(journal_file_))
      journal_.close();  // the program may have taken its name
    if (is_journal(journal_file_))
      report.complete ? void(fs::remove(journal_file_)) : fs::resize_file(journal_file_, 0);
    if (report.complete) write_tables(report, target);
  });
  if (report.complete) claim_.reset();
  return saved;
}

void OutputFolder::add_to_journal(const Report& progress) {
  try_writing([&] {
    if (!is_journal(journal_file_)) return expire();
    journal_.clear();
    if (!(journal_ << to_json_line(progress) << std::flush))
      throw std::system_error(errno, std::generic_category());
  });
}

bool OutputFolder::try_writing(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::system_error& error) {
    const std::string cause = error.code() == std::errc::file_exists ? error.what() : error.code().message();
    if (!has_failed_.exchange(true))
      builder_.warn("out: cannot write in " + out_.string() + " (" + cause + "). The program goes on");
    return false;
  }
}

}  // namespace freebench
