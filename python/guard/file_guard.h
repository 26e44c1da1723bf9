// Keeps a child process, and all that it starts, from changing the files that are there.
//
// Checkpoints are written from C++, Rust and other processes too, so only the kernel sees every write. A
// seccomp filter makes each call that names a file wait for a thread of this process. That needs no
// privilege. It guards against accidents, and is no sandbox for a hostile script.
#pragma once

#include <array>
#include <thread>

#include "overlay.h"

namespace freebench::guard {

class FileGuard {
 public:
  static bool is_available();

  /// See Overlay for `open_paths`. Throws std::system_error.
  explicit FileGuard(const std::vector<std::filesystem::path>& open_paths);
  ~FileGuard() { finish(/*keeps_new_files=*/true); }
  FileGuard(const FileGuard&) = delete;
  FileGuard& operator=(const FileGuard&) = delete;

  /// For the child to call, between fork and exec. Throws std::system_error.
  void enter() const;

  /// For the parent to call, once the child has ended.
  void finish(bool keeps_new_files);

 private:
  void serve();

  Overlay overlay_;
  Descriptor parents_end_;
  Descriptor childs_end_;
  std::thread thread_;
};

}  // namespace freebench::guard
