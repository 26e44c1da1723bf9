// The files as a trial sees them. What was there before never changes, and yet the script reads back what it
// wrote: a changed file has a nameless stand-in, and a removed one is hidden. New files are real, and are
// removed at the end.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "descriptor.h"

namespace freebench::guard {

/// Paths are absolute, with their links resolved. A function that returns bool says whether it has done the
/// work; if not, the kernel may. Each throws std::system_error with the error that the script should get.
class Overlay {
 public:
  using Path = std::filesystem::path;

  /// Whatever lies within one of `open_paths`, which may end in a glob, is written as usual, and stays.
  explicit Overlay(const std::vector<Path>& open_paths);

  /// Whether reading gives what is on the disk.
  [[nodiscard]] bool is_clear() const { return stand_ins_.empty() && hidden_.empty(); }
  [[nodiscard]] bool is_hidden(const Path& path) const { return hidden_.contains(path); }
  [[nodiscard]] const Descriptor* stand_in_of(const Path& path) const;
  [[nodiscard]] bool is_protected(const Path& path) const;

  /// Empty if the kernel may open it.
  Descriptor open(const Path& path, int flags);
  /// A folder, a link or a special file.
  bool create(const Path& path);
  bool remove(const Path& path, bool as_folder);
  bool truncate(const Path& path, off_t size);
  bool rename(const Path& from, const Path& to, unsigned flags);
  bool link(const Path& from, const Path& to);

  void remove_new_files();

 private:
  [[nodiscard]] bool is_open(const Path& path) const;
  [[nodiscard]] bool is_visible(const Path& path) const;
  [[nodiscard]] std::vector<Path> visible_entries(const Path& folder) const;
  void note_if_new(const Path& path);
  const Descriptor& make_stand_in(const Path& path, const Path& content);
  [[nodiscard]] Path content_of(const Path& path) const;
  void copy(const Path& from, const Path& to);
  void move(const Path& from, const Path& to);

  std::vector<Path> open_paths_;
  std::set<Path> created_;
  std::set<Path> hidden_;
  std::map<Path, Descriptor> stand_ins_;
};

}  // namespace freebench::guard
