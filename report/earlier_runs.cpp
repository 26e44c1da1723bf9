#include "report/earlier_runs.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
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

std::vector<fs::path> entries_of(const fs::path& folder, const std::string& glob) {
  std::vector<fs::path> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    if (fnmatch(glob.c_str(), entry.path().filename().c_str(), FNM_EXTMATCH) == 0)
      found.push_back(entry.path());
  }
  return found;
}

void set_aside(const fs::path& out, const std::vector<fs::path>& paths, bool may_join) {
  if (paths.empty()) return;
  int number = 0;
  for (const fs::path& each : entries_of(out / "earlier", "+([0-9])")) {
    if (const std::string name = each.filename(); name.size() < 9) number = std::max(number, std::stoi(name));
  }
  const auto target_of = [&](const fs::path& path) {
    return out / "earlier" / std::to_string(number) / path.lexically_relative(out);
  };
  const auto is_taken = [&](const fs::path& path) { return fs::exists(target_of(path)); };
  if (number == 0 || !may_join || is_taken(out / "report.json") || std::ranges::any_of(paths, is_taken))
    ++number;
  for (const fs::path& path : paths) {
    fs::create_directories(target_of(path).parent_path());
    fs::rename(path, target_of(path));
    std::error_code not_empty;
    if (path.parent_path() != out) fs::remove(path.parent_path(), not_empty);
  }
}

}  // namespace freebench
