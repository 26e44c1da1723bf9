// Where one process of a run writes.
#pragma once

#include <freebench/report.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>

#include "common/file_lock.h"
#include "report/report_builder.h"

namespace freebench {

/// Nothing but its constructor throws: all that cannot be written is one warning.
class OutputFolder {
 public:
  /// Throws std::invalid_argument if `out` cannot be written.
  OutputFolder(const std::filesystem::path& out, ReportBuilder& builder);

  /// Moves what earlier runs left aside, unless `out` is prepared. May be called again once the process has a
  /// rank.
  void claim(std::optional<int> rank, bool is_prepared);

  [[nodiscard]] std::optional<int> rank() const;
  /// `out`, or a folder within it if another run is still writing there.
  [[nodiscard]] std::filesystem::path root() const;
  /// Where the report goes.
  [[nodiscard]] std::filesystem::path folder() const;
  /// For the files of one step, as msprobe lays them out.
  [[nodiscard]] std::filesystem::path folder_of_step(std::int64_t step) const;

  /// The report's file, spelt as the options spell `out`.
  [[nodiscard]] std::string shown_report() const;

  /// Whether report.json lacks a site or is old. The journal has the rest, but for the statistics.
  [[nodiscard]] bool is_stale() const;
  void expire() { next_save_ = {}; }
  /// A complete report also gives up the claim. Returns whether it was written.
  bool save(const Report& report);
  /// Appends a ReportBuilder::progress().
  void add_to_journal(const Report& progress);

  /// Runs work that writes. Returns false if that throws std::system_error.
  bool try_writing(const std::function<void()>& work);

 private:
  mutable std::mutex mutex_;
  std::filesystem::path given_;
  std::filesystem::path out_;
  std::filesystem::path root_;
  std::optional<int> rank_;
  ReportBuilder& builder_;
  std::optional<FileLock> claim_;
  std::filesystem::path journal_file_;
  std::ofstream journal_;
  std::int64_t saved_sites_ = 0;
  std::chrono::steady_clock::time_point next_save_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace freebench
