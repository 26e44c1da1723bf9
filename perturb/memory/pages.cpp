#include "perturb/memory/pages.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace freebench::perturb {
namespace {

/// It is the program's, for a checkpoint.
constexpr std::uintmax_t kLeftOnDisk = 1 << 30;

[[noreturn]] void fail(int code) { throw std::system_error(code, std::generic_category()); }

void require_room(const std::filesystem::path& folder, std::uintmax_t bytes) {
  const std::filesystem::space_info disk = std::filesystem::space(folder);
  if (disk.available < bytes + std::min(kLeftOnDisk, disk.capacity / 8)) fail(ENOSPC);
  // A file beyond this limit would end the process with a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) fail(EFBIG);
}

void require_mapped(void* address, std::int64_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, address != MAP_FAILED, "can't allocate memory for ", bytes, " bytes");
}

void write_all(int file, const char* data, std::int64_t bytes) {
  while (bytes > 0) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(file, data, bytes));
    if (written < 0) fail(errno);
    data += written;
    bytes -= written;
  }
}

}  // namespace

std::int64_t Pages::rounded_up(std::int64_t bytes) {
  static const std::int64_t page = sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) / page * page;
}

Pages::Pages(std::int64_t bytes, bool in_file) : bytes_(bytes) {
  if (in_file) {
    map_file();
    return;
  }
  data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require_mapped(data_, bytes);
  madvise(data_, bytes, MADV_HUGEPAGE);  // far fewer faults, where the system has them
}

Pages::~Pages() { munmap(data_, bytes_); }

void Pages::map_file() try {
  const std::filesystem::path folder = std::filesystem::temp_directory_path();
  require_room(folder, bytes_);
  std::string name = folder / "freebench-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  if (file < 0) fail(errno);
  unlink(name.c_str());
  const auto closing = c10::make_scope_exit([file] { close(file); });
  // Either takes the disk's blocks now: a mapping that finds the disk full later ends the process.
  if (data_ != nullptr) {
    write_all(file, static_cast<const char*>(data_), bytes_);
  } else if (const int code = posix_fallocate(file, 0, bytes_); code != 0) {
    fail(code);
  }
  void* const mapped =
      mmap(data_, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | (data_ != nullptr ? MAP_FIXED : 0), file, 0);
  if (mapped == MAP_FAILED && errno != ENOMEM) fail(errno);
  require_mapped(mapped, bytes_);
  data_ = mapped;
  is_in_file_ = true;
} catch (const std::system_error& error) {
  throw NoRoomOnDisk(error.code().message());
}

void Pages::page_out() { is_in_file_ ? void(madvise(data_, bytes_, MADV_DONTNEED)) : map_file(); }

void Pages::fetch_ahead() const { madvise(data_, bytes_, MADV_WILLNEED); }

}  // namespace freebench::perturb
