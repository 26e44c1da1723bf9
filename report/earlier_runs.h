// A run never replaces the files of an earlier one: it moves them to `out`/earlier/N.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace freebench {

/// Holds an advisory lock on a file or a folder, until it dies or the process does.
class FileLock {
 public:
  FileLock() = default;
  /// Tries for up to `timeout` milliseconds. Where the file system has no locks, it counts as held.
  explicit FileLock(const std::filesystem::path& path, int timeout = 0);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  [[nodiscard]] bool is_taken_by_another() const { return is_taken_by_another_; }

 private:
  int descriptor_ = -1;
  bool is_taken_by_another_ = false;
};

/// How long to wait for the lock on `out`, under which the ranks of a job take turns at moving files.
inline constexpr int kLockTimeout = 30'000;

/// The entries of a folder, which need not exist, whose names match an extended glob.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder, const std::string& glob);

/// Moves `paths`, which lie within `out`, to the same places in a folder of `out`/earlier. With `may_join`,
/// that is the newest one if none of them is there yet. Throws std::system_error.
void set_aside(const std::filesystem::path& out, const std::vector<std::filesystem::path>& paths,
               bool may_join);

}  // namespace freebench
