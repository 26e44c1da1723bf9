#include "overlay.h"

#include <fnmatch.h>
#include <sys/sendfile.h>

#include <algorithm>
#include <cstdio>
#include <ranges>

namespace freebench::guard {
namespace {

namespace fs = std::filesystem;

fs::file_type type_of(const fs::path& path) {
  std::error_code absent;
  return fs::symlink_status(path, absent).type();
}

bool is_on_disk(const fs::path& path) { return type_of(path) != fs::file_type::not_found; }

bool is_within(const fs::path& path, const fs::path& pattern) {
  const auto matches = [](const fs::path& glob, const fs::path& name) {
    return glob == name || (glob.native().ends_with('*') && fnmatch(glob.c_str(), name.c_str(), 0) == 0);
  };
  return std::ranges::mismatch(pattern, path, matches).in1 == pattern.end();
}

/// On the file's own disk if that can be, since it may be as large as a checkpoint.
Descriptor nameless_file_beside(const fs::path& path) {
  try {
    return {path.parent_path(), O_TMPFILE | O_RDWR};
  } catch (const std::system_error&) {
    std::string name = fs::temp_directory_path() / "freebench-XXXXXX";
    Descriptor made(checked(mkostemp(name.data(), O_CLOEXEC)));
    fs::remove(name);
    return made;
  }
}

}  // namespace

Overlay::Overlay(const std::vector<Path>& open_paths) {
  for (const Path& each : open_paths) {
    std::error_code unreachable;
    const Path path = fs::weakly_canonical(fs::absolute(each), unreachable);
    if (!unreachable) open_paths_.push_back(path.has_filename() ? path : path.parent_path());
  }
}

bool Overlay::is_open(const Path& path) const {
  if (is_within(path, "/proc") || (is_within(path, "/dev") && !is_within(path, "/dev/shm"))) return true;
  return std::ranges::find(path, "__pycache__") != path.end() ||
         std::ranges::any_of(open_paths_, [&](const Path& each) { return is_within(path, each); });
}

bool Overlay::is_protected(const Path& path) const {
  if (created_.contains(path) || is_open(path)) return false;
  const fs::file_type type = type_of(path);
  const bool is_new_socket = type == fs::file_type::socket && created_.contains(path.parent_path());
  return type != fs::file_type::not_found && !is_new_socket;
}

bool Overlay::is_visible(const Path& path) const { return !is_hidden(path) && is_on_disk(path); }

std::vector<fs::path> Overlay::visible_entries(const Path& folder) const {
  std::vector<Path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!is_hidden(entry.path())) found.push_back(entry.path());
  }
  return found;
}

const Descriptor* Overlay::stand_in_of(const Path& path) const {
  const auto found = stand_ins_.find(path);
  return found == stand_ins_.end() ? nullptr : &found->second;
}

fs::path Overlay::content_of(const Path& path) const {
  const Descriptor* stand_in = stand_in_of(path);
  return stand_in == nullptr ? path : stand_in->path();
}

void Overlay::note_if_new(const Path& path) {
  if (is_hidden(path.parent_path())) fail(ENOENT);
  if (!is_on_disk(path) && !is_open(path)) created_.insert(path);
}

const Descriptor& Overlay::make_stand_in(const Path& path, const Path& content) {
  Descriptor made = nameless_file_beside(path);
  if (!content.empty()) {
    const Descriptor source(content, O_RDONLY);
    while (checked(sendfile(made.get(), source.get(), nullptr, std::size_t{1} << 30)) > 0) {
    }
  }
  hidden_.erase(path);
  return stand_ins_[path] = std::move(made);
}

Descriptor Overlay::open(const Path& path, int flags) {
  const bool creates = (flags & O_CREAT) != 0;
  const bool empties = (flags & O_TRUNC) != 0;
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || empties;
  const Descriptor* stand_in = stand_in_of(path);
  if (is_hidden(path)) {
    if (!creates || is_hidden(path.parent_path())) fail(ENOENT);
    stand_in = &make_stand_in(path, {});
  } else if (creates && (flags & O_EXCL) != 0 && is_on_disk(path)) {
    fail(EEXIST);
  } else if (stand_in == nullptr && writes && is_protected(path) && type_of(path) == fs::file_type::regular) {
    checked(access(path.c_str(), W_OK));
    stand_in = &make_stand_in(path, empties ? Path() : path);
  }
  if (stand_in != nullptr) return {stand_in->path(), flags & ~(O_CREAT | O_EXCL | O_NOFOLLOW)};
  if (creates) note_if_new(path);
  return {};
}

bool Overlay::create(const Path& path) {
  note_if_new(path);
  return hidden_.erase(path) > 0;
}

bool Overlay::remove(const Path& path, bool as_folder) {
  if (is_hidden(path)) fail(ENOENT);
  if (!is_protected(path)) return false;
  const bool is_folder = type_of(path) == fs::file_type::directory;
  if (is_folder != as_folder) fail(is_folder ? EISDIR : ENOTDIR);
  if (is_folder && !visible_entries(path).empty()) fail(ENOTEMPTY);
  stand_ins_.erase(path);
  hidden_.insert(path);
  return true;
}

bool Overlay::truncate(const Path& path, off_t size) {
  const Descriptor stand_in = open(path, O_WRONLY);
  return stand_in && checked(ftruncate(stand_in.get(), size)) == 0;
}

void Overlay::copy(const Path& from, const Path& to) {
  const bool is_file = type_of(from) == fs::file_type::regular;
  if (is_protected(to)) {
    if (is_file) make_stand_in(to, content_of(from));
    hidden_.erase(to);
    return;
  }
  note_if_new(to);
  if (type_of(from) == fs::file_type::directory) {
    fs::create_directory(to);
    return;
  }
  fs::remove(to);
  is_file ? static_cast<void>(fs::copy_file(content_of(from), to))
          : fs::copy(from, to, fs::copy_options::copy_symlinks);
}

void Overlay::move(const Path& from, const Path& to) {
  const fs::file_type type = type_of(from);
  if (type == fs::file_type::regular && !is_protected(from) && is_protected(to)) {
    stand_ins_[to] = Descriptor(from, O_RDONLY);  // whoever has it open goes on writing to the same file
    hidden_.erase(to);
  } else {
    copy(from, to);
  }
  if (type == fs::file_type::directory) {
    for (const Path& entry : visible_entries(from)) move(entry, to / entry.filename());
  }
  if (!remove(from, type == fs::file_type::directory)) fs::remove(from);
}

bool Overlay::rename(const Path& from, const Path& to, unsigned flags) {
  if (!is_visible(from)) fail(ENOENT);
  if (from == to || is_within(to, from)) return false;  // nothing happens, or it fails
  note_if_new(to);
  if (!is_protected(from) && !is_protected(to)) {
    std::vector<Path> moved;
    for (auto each = created_.upper_bound(from); each != created_.end() && is_within(*each, from); ++each)
      moved.push_back(to / each->lexically_relative(from));
    for (const Path& each : moved) note_if_new(each);
    return false;
  }
  if ((flags & ~unsigned{RENAME_NOREPLACE}) != 0) fail(EINVAL);
  if (is_visible(to)) {
    const bool is_folder = type_of(to) == fs::file_type::directory;
    if (flags != 0) fail(EEXIST);
    if (is_folder != (type_of(from) == fs::file_type::directory)) fail(is_folder ? EISDIR : ENOTDIR);
    if (is_folder && !visible_entries(to).empty()) fail(ENOTEMPTY);
  }
  move(from, to);
  return true;
}

bool Overlay::link(const Path& from, const Path& to) {
  if (is_hidden(from)) fail(ENOENT);
  if (is_visible(to)) fail(EEXIST);
  note_if_new(to);
  if (!is_protected(from) && !is_protected(to)) return false;
  copy(from, to);  // a write through a real link would reach the original
  return true;
}

void Overlay::remove_new_files() {
  std::error_code stays;  // as a folder does that another program has written in
  for (const Path& each : std::views::reverse(created_)) {
    if (type_of(each) == fs::file_type::directory) {
      for (const fs::directory_entry& entry : fs::directory_iterator(each, stays)) {
        if (type_of(entry.path()) == fs::file_type::socket) fs::remove(entry.path(), stays);
      }
    }
    fs::remove(each, stays);
  }
  created_.clear();
}

}  // namespace freebench::guard
