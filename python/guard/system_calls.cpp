#include "system_calls.h"

#include <dirent.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <fstream>

namespace freebench::guard {
namespace {

enum class Action : std::uint8_t {
  // These only read.
  kLook,
  kStat,
  kStatx,
  kList,
  // These may write.
  kOpen,
  kCreateFile,
  kCreate,
  kUnlink,
  kRemoveFolder,
  kTruncate,
  kRename,
  kLink,
  kSetAttribute,
};

constexpr int kNone = -1;

/// Where a call has a folder's descriptor and a path from there, among its arguments.
struct Place {
  int folder = kNone;
  int path = kNone;
};

struct Signature {
  int number;
  Action action;
  Place place;
  /// Whether it follows a link at the end of its path, unless its flags forbid that.
  bool follows = false;
  int flags = kNone;
  Place target;
};

// Newer than the oldest headers that we build with. Such calls have one number on all architectures.
constexpr int kFchmodat2 = 452;
constexpr int kSetxattrat = 463;
constexpr int kRemovexattrat = 466;
constexpr int kFaccessat2 = 439;
constexpr int kOpenat2 = 437;
constexpr int kIoUringSetup = 425;
constexpr int kPidfdOpen = 434;
constexpr int kPidfdGetfd = 438;

const std::vector<Signature>& signatures() {
  using enum Action;
  constexpr Place kPath{kNone, 0};
  constexpr Place kAt{0, 1};
  constexpr Place kOpened{0, kNone};
  static const std::vector<Signature> all{
      {SYS_openat, kOpen, kAt, true, 2},
      {SYS_newfstatat, kStat, kAt, true, 3},
      {SYS_statx, kStatx, kAt, true, 2},
      {SYS_faccessat, kLook, kAt, true},
      {kFaccessat2, kLook, kAt, true, 3},
      {SYS_getdents64, kList, kOpened},
      {SYS_mkdirat, kCreate, kAt},
      {SYS_mknodat, kCreate, kAt},
      {SYS_symlinkat, kCreate, {1, 2}},
      {SYS_unlinkat, kUnlink, kAt, false, 2},
      {SYS_truncate, kTruncate, kPath, true},
      {SYS_renameat, kRename, kAt, false, kNone, {2, 3}},
      {SYS_renameat2, kRename, kAt, false, 4, {2, 3}},
      {SYS_linkat, kLink, kAt, true, kNone, {2, 3}},
      {SYS_fchmod, kSetAttribute, kOpened},
      {SYS_fchmodat, kSetAttribute, kAt, true},
      {kFchmodat2, kSetAttribute, kAt, true, 3},
      {SYS_fchown, kSetAttribute, kOpened},
      {SYS_fchownat, kSetAttribute, kAt, true, 4},
      {SYS_utimensat, kSetAttribute, kAt, true, 3},
      {SYS_setxattr, kSetAttribute, kPath, true},
      {SYS_lsetxattr, kSetAttribute, kPath},
      {SYS_fsetxattr, kSetAttribute, kOpened},
      {SYS_removexattr, kSetAttribute, kPath, true},
      {SYS_lremovexattr, kSetAttribute, kPath},
      {SYS_fremovexattr, kSetAttribute, kOpened},
#ifdef SYS_open
      {SYS_open, kOpen, kPath, true, 1},
      {SYS_creat, kCreateFile, kPath, true},
      {SYS_stat, kStat, kPath, true},
      {SYS_lstat, kStat, kPath},
      {SYS_access, kLook, kPath, true},
      {SYS_mkdir, kCreate, kPath},
      {SYS_mknod, kCreate, kPath},
      {SYS_symlink, kCreate, {kNone, 1}},
      {SYS_unlink, kUnlink, kPath},
      {SYS_rmdir, kRemoveFolder, kPath},
      {SYS_rename, kRename, kPath, false, kNone, {kNone, 1}},
      {SYS_link, kLink, kPath, true, kNone, {kNone, 1}},
      {SYS_chmod, kSetAttribute, kPath, true},
      {SYS_chown, kSetAttribute, kPath, true},
      {SYS_lchown, kSetAttribute, kPath},
      {SYS_utime, kSetAttribute, kPath, true},
      {SYS_utimes, kSetAttribute, kPath, true},
      {SYS_futimesat, kSetAttribute, kAt, true},
#endif
  };
  return all;
}

/// The thread that waits for the answer.
class Caller {
 public:
  using Path = std::filesystem::path;

  explicit Caller(const Request& request)
      : request_(request),
        entry_("/proc/" + std::to_string(request.thread)),
        memory_(entry_ / "mem", O_RDWR) {}

  [[nodiscard]] std::uint64_t argument(int index) const { return request_.arguments.at(index); }

  [[nodiscard]] Path path_at(Place place, bool follows) const {
    Path path = place.path == kNone || argument(place.path) == 0 ? "" : text_at(argument(place.path));
    if (path.is_relative()) {
      const int folder = place.folder == kNone ? AT_FDCWD : static_cast<int>(argument(place.folder));
      path =
          read_symlink(folder == AT_FDCWD ? entry_ / "cwd" : entry_ / "fd" / std::to_string(folder)) / path;
    }
    while (!path.has_filename() && path.has_relative_path()) path = path.parent_path();
    // These name the caller's own descriptors, and would name ours if we resolved them.
    for (const char* own : {"/proc/", "/dev/fd/", "/dev/std"}) {
      if (path.native().starts_with(own)) return path;
    }
    for (int links = 0; follows && is_symlink(path); ++links) {
      if (links == 40) fail(ELOOP);
      path = path.parent_path() / read_symlink(path);
    }
    if (!path.has_filename() || path.filename() == "." || path.filename() == "..")
      return weakly_canonical(path);
    return weakly_canonical(path.parent_path()) / path.filename();
  }

  void write(int index, const void* bytes, std::size_t size) const {
    checked(pwrite(memory_.get(), bytes, size, static_cast<off_t>(argument(index))));
  }

  /// It shares its position with the caller's.
  [[nodiscard]] Descriptor descriptor(int index) const {
    std::ifstream status(entry_ / "status");
    std::string word;
    while (status >> word && word != "Tgid:") {
    }
    pid_t process = 0;
    status >> process;
    const Descriptor handle(checked(syscall(kPidfdOpen, process, 0)));                   // NOLINT(*-vararg)
    return Descriptor(checked(syscall(kPidfdGetfd, handle.get(), argument(index), 0)));  // NOLINT(*-vararg)
  }

 private:
  [[nodiscard]] std::string text_at(std::uint64_t address) const {
    std::array<char, PATH_MAX + 1> text{};
    if (pread(memory_.get(), text.data(), PATH_MAX, static_cast<off_t>(address)) <= 0) fail(EFAULT);
    return text.data();
  }

  const Request& request_;
  Path entry_;
  Descriptor memory_;
};

/// Returns the number of bytes.
std::int64_t list_visible(const Caller& caller, const Caller::Path& folder, const Overlay& overlay) {
  const Descriptor opened = caller.descriptor(0);
  std::string entries(std::min<std::size_t>(caller.argument(2), 1 << 16), '\0');
  std::string kept;
  while (kept.empty()) {
    const auto size =
        checked(syscall(SYS_getdents64, opened.get(), entries.data(), entries.size()));  // NOLINT
    if (size == 0) break;
    decltype(dirent64::d_reclen) length = 0;
    for (std::int64_t at = 0; at < size; at += length) {
      std::memcpy(&length, &entries[at + offsetof(dirent64, d_reclen)], sizeof length);
      if (!overlay.is_hidden(folder / &entries[at + offsetof(dirent64, d_name)]))
        kept.append(entries, at, length);
    }
  }
  caller.write(1, kept.data(), kept.size());
  return std::ssize(kept);
}

Answer done_if(bool is_done) { return is_done ? Answer{0} : Answer{}; }

Answer look(const Caller& caller, const Signature& call, const Caller::Path& path, const Overlay& overlay) {
  if (call.action == Action::kList) return {list_visible(caller, path, overlay)};
  if (overlay.is_hidden(path)) return {-ENOENT};
  const Descriptor* stand_in = overlay.stand_in_of(path);
  if (stand_in == nullptr || call.action == Action::kLook) return {};
  if (call.action == Action::kStat) {
    struct stat status{};
    checked(fstat(stand_in->get(), &status));
    caller.write(call.place.path + 1, &status, sizeof status);
  } else {
    struct statx status{};
    checked(statx(stand_in->get(), "", AT_EMPTY_PATH, static_cast<unsigned>(caller.argument(3)), &status));
    caller.write(4, &status, sizeof status);
  }
  return {0};
}

Answer act(const Caller& caller, const Signature& call, int flags, Overlay& overlay) {
  const bool opens = call.action == Action::kOpen || call.action == Action::kCreateFile;
  const int forbidding = opens ? O_NOFOLLOW | ((flags & O_CREAT) != 0 ? O_EXCL : 0) : AT_SYMLINK_NOFOLLOW;
  const Caller::Path path = caller.path_at(call.place, call.follows && (flags & forbidding) == 0);
  switch (call.action) {
    case Action::kOpen:
    case Action::kCreateFile:
      return {.file = overlay.open(path, flags), .closes_on_exec = (flags & O_CLOEXEC) != 0};
    case Action::kCreate:
      return done_if(overlay.create(path));
    case Action::kUnlink:
    case Action::kRemoveFolder:
      return done_if(
          overlay.remove(path, call.action == Action::kRemoveFolder || (flags & AT_REMOVEDIR) != 0));
    case Action::kTruncate:
      return done_if(overlay.truncate(path, static_cast<off_t>(caller.argument(1))));
    case Action::kRename:
      return done_if(overlay.rename(path, caller.path_at(call.target, false), flags));
    case Action::kLink:
      return done_if(overlay.link(path, caller.path_at(call.target, false)));
    case Action::kSetAttribute:
      return overlay.is_hidden(path) ? Answer{-ENOENT} : done_if(overlay.is_protected(path));
    default:
      return look(caller, call, path, overlay);
  }
}

}  // namespace

std::vector<int> guarded_calls() {
  std::vector<int> numbers(signatures().size());
  std::ranges::transform(signatures(), numbers.begin(), &Signature::number);
  return numbers;
}

std::vector<int> refused_calls() {
  return {kOpenat2, kIoUringSetup, kSetxattrat, kRemovexattrat, SYS_open_by_handle_at};
}

Answer answer(const Request& request, Overlay& overlay) {
  const Signature& call = *std::ranges::find(signatures(), request.number, &Signature::number);
  const int flags = call.action == Action::kCreateFile ? O_CREAT | O_WRONLY | O_TRUNC
                    : call.flags == kNone              ? 0
                                                       : static_cast<int>(request.arguments.at(call.flags));
  const bool is_look = call.action < Action::kOpen;
  const bool only_reads =
      is_look || (call.action == Action::kOpen && (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == 0);
  // A call on a descriptor is about the file that was opened, whatever has become of its name.
  const bool is_of_descriptor = is_look && (flags & AT_EMPTY_PATH) != 0;
  if ((only_reads && overlay.is_clear()) || is_of_descriptor) return {};
  try {
    return act(Caller(request), call, flags, overlay);
  } catch (const std::system_error& error) {
    return is_look ? Answer{} : Answer{-error.code().value()};
  }
}

}  // namespace freebench::guard
