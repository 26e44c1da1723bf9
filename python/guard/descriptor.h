// An open file that closes itself, and system calls that throw.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

namespace freebench::guard {

[[noreturn]] inline void fail(int error) { throw std::system_error(error, std::generic_category()); }

/// Returns the result of a system call, or throws its error.
auto checked(auto result) {
  if (result < 0) fail(errno);
  return result;
}

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(std::int64_t number) : number_(static_cast<int>(number)) {}
  /// Throws std::system_error.
  Descriptor(const std::filesystem::path& path, int flags)
      : number_(checked(open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR))) {}  // NOLINT(*-vararg)
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  /// Opens the same file again, even if it has no name.
  [[nodiscard]] std::filesystem::path path() const { return "/proc/self/fd/" + std::to_string(number_); }

 private:
  int number_ = -1;
};

}  // namespace freebench::guard
