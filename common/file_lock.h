#pragma once

#include <filesystem>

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

/// How long to wait for a lock under which the ranks of a job take turns.
inline constexpr int kLockTimeout = 30'000;

}  // namespace freebench
