// Where one process of a run writes.
#pragma once

#include <freebench/report.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>

#include "report/earlier.h"
#include "report/ledger.h"

namespace freebench {

/// What each checked step has changed since report.json was saved, a line for each. It exists, and is locked,
/// while its run lasts.
inline constexpr const char* kJournal = "journal.jsonl";

/// Nothing but its constructor throws: all that cannot be written is one warning.
class Destination {
 public:
  /// Throws std::invalid_argument if `out` cannot be written.
  Destination(const std::filesystem::path& out, Ledger& ledger);

  /// Moves what earlier runs left aside. May be called again once the process has a rank.
  void claim(std::optional<int> rank);

  /// `out`, or a folder within it if another run is still writing there.
  [[nodiscard]] std::filesystem::path root() const;
  /// Where the report goes.
  [[nodiscard]] std::filesystem::path folder() const;
  /// For the files of one step, as msprobe lays them out.
  [[nodiscard]] std::filesystem::path folder_of_step(std::int64_t step) const;

  /// A complete report also gives up the claim. Returns whether it was written.
  bool save(const Report& report);
  /// Appends a Ledger::progress().
  void add_to_journal(const Report& progress);

  /// Runs work that writes. Returns false if that throws std::system_error.
  bool try_writing(const std::function<void()>& work);

 private:
  mutable std::mutex mutex_;
  std::filesystem::path out_;
  std::filesystem::path root_;
  std::optional<int> rank_;
  Ledger& ledger_;
  std::optional<FileLock> claim_;
  std::ofstream journal_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace freebench
