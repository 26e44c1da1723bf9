#include "common/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

namespace freebench {

namespace fs = std::filesystem;

FileLock::FileLock(const fs::path& path, int timeout)
    : descriptor_(
          open(path.c_str(), (fs::is_directory(path) ? O_RDONLY : O_RDWR) | O_CLOEXEC)) {  // NOLINT(*-vararg)
  constexpr int kPause = 5;
  while (descriptor_ >= 0 && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    is_taken_by_another_ = (timeout -= kPause) < 0;
    if (is_taken_by_another_) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(kPause));
  }
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  flock(descriptor_, LOCK_UN);  // a forked worker may still have the file open
  close(descriptor_);
}

}  // namespace freebench
