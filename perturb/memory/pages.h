// Memory whose contents can go to a file while its address stays.
#pragma once

#include <cstdint>
#include <new>
#include <string>

namespace freebench::perturb {

/// A temporary file could not be made or filled.
class NoRoomOnDisk final : public std::bad_alloc {
 public:
  explicit NoRoomOnDisk(std::string text) : text_(std::move(text)) {}
  [[nodiscard]] const char* what() const noexcept override { return text_.c_str(); }

 private:
  std::string text_;
};

/// Each file is the user's alone and has no name, so it goes with its mapping, however the process ends.
class Pages {
 public:
  /// `bytes` are whole pages. Throws std::bad_alloc.
  Pages(std::int64_t bytes, bool in_file);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  static std::int64_t rounded_up(std::int64_t bytes);

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] bool is_in_file() const { return is_in_file_; }

  /// Leaves the contents to the file, from which the system fetches them when they are used. No thread may
  /// write them meanwhile. Throws NoRoomOnDisk, and has then changed nothing.
  void page_out();
  /// Starts reading them from the disk, unless the system still has them.
  void fetch_ahead() const;

 private:
  void map_file();

  void* data_ = nullptr;
  std::int64_t bytes_;
  bool is_in_file_ = false;
};

}  // namespace freebench::perturb
