#include "common/own_files.h"

#include <algorithm>
#include <array>
#include <boost/crc.hpp>
#include <cerrno>
#include <fstream>
#include <iomanip>
#include <optional>
#include <ranges>
#include <sstream>

#include "common/file_lock.h"
#include "common/files.h"

namespace freebench {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLedgerHead = "# The files that freebench wrote here. Format 1.";

struct Stamp {
  std::uintmax_t size = 0;
  std::uint32_t checksum = 0;

  bool operator==(const Stamp&) const = default;
};

Stamp stamp_of(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  boost::crc_32_type checksum;
  std::uintmax_t size = 0;
  for (std::array<char, 1 << 14> buffer{}; stream.read(buffer.data(), buffer.size()).gcount() > 0;) {
    checksum.process_bytes(buffer.data(), stream.gcount());
    size += stream.gcount();
  }
  return {size, checksum.checksum()};
}

/// A link is the user's, wherever it leads.
bool holds(const fs::path& file, const Stamp& stamp) {
  return fs::is_regular_file(fs::symlink_status(file)) && fs::file_size(file) == stamp.size &&
         stamp_of(file) == stamp;
}

bool is_taken(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

/// That of a file's folder, as it was read. It keeps other writers out while it lives.
class Ledger {
 public:
  struct Entry {
    std::string name;
    std::string wanted;  ///< the name without its number
    Stamp stamp;
  };

  Ledger(const fs::path& file, bool will_change)
      : folder_(file.parent_path()), file_(folder_ / ".freebench") {
    while (will_change && !lock()) lock_.reset();
    std::ifstream stream(file_, std::ios::binary);
    std::string head;
    if (std::getline(stream, head) && head != kLedgerHead) return;  // nothing is then known to be ours
    for (Entry each; stream >> each.stamp.size >> each.stamp.checksum >> std::quoted(each.name) >>
                     std::quoted(each.wanted);)
      entries_.push_back(each);
  }

  /// The newest comes last.
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] fs::path path_of(const Entry& entry) const {
    return folder_ / fs::path(entry.name).filename();
  }
  [[nodiscard]] const Entry* find(const fs::path& file) const {
    const auto found = std::ranges::find(entries_, file.filename().string(), &Entry::name);
    return found == entries_.end() ? nullptr : &*found;
  }
  [[nodiscard]] bool owns(const fs::path& file) const {
    return std::ranges::any_of(
        entries_, [&](const Entry& each) { return each.name == file.filename() && holds(file, each.stamp); });
  }

  void add(Entry entry) { entries_.push_back(std::move(entry)); }
  void forget(const fs::path& file) {
    std::erase_if(entries_, [&](const Entry& each) { return each.name == file.filename(); });
  }

  void save() const {
    if (entries_.empty()) return void(fs::remove(file_));
    std::ostringstream text;
    text << kLedgerHead << '\n';
    for (const auto& [name, wanted, stamp] : entries_) {
      text << stamp.size << ' ' << stamp.checksum << ' ' << std::quoted(name) << ' ' << std::quoted(wanted)
           << '\n';
    }
    std::fstream stream(file_, std::ios::binary | std::ios::in | std::ios::out);
    if (!(stream << text.str() << std::flush)) throw std::system_error(errno, std::generic_category(), file_);
    fs::resize_file(file_, text.str().size());
  }

 private:
  /// Returns false if another process has removed the ledger meanwhile.
  bool lock() {
    if (!std::ofstream(file_, std::ios::app)) throw std::system_error(errno, std::generic_category(), file_);
    lock_.emplace(file_, kLockTimeout);
    return fs::exists(file_);
  }

  fs::path folder_;
  fs::path file_;
  std::optional<FileLock> lock_;
  std::vector<Entry> entries_;
};

}  // namespace

fs::path numbered(const fs::path& file, int number) {
  return number == 0 ? file
                     : fs::path(file).replace_extension(std::to_string(number) + file.extension().string());
}

fs::path write_own(const fs::path& file, std::string_view content) {
  return keep_own(write_draft(file, content), file);
}

fs::path keep_own(const fs::path& draft, const fs::path& file) try {
  const Stamp made = stamp_of(draft);
  Ledger ledger(file, /*will_change=*/true);
  fs::path target = file;
  for (int number = 1; is_taken(target) && !ledger.owns(target) && !holds(target, made); ++number)
    target = numbered(file, number);
  // The process may be killed between any two of these, so for a moment both contents count as ours.
  const Ledger::Entry entry{target.filename(), file.filename(), made};
  ledger.add(entry);
  ledger.save();
  holds(target, made) ? void(fs::remove(draft)) : fs::rename(draft, target);
  ledger.forget(target);
  ledger.add(entry);
  ledger.save();
  return target;
} catch (const std::system_error&) {
  std::error_code ignored;
  fs::remove(draft, ignored);
  throw;
}

fs::path find_own(const fs::path& file) {
  const Ledger ledger(file, /*will_change=*/false);
  for (const Ledger::Entry& each : ledger.entries() | std::views::reverse) {
    if (each.wanted == file.filename() && is_taken(ledger.path_of(each))) return ledger.path_of(each);
  }
  return file;
}

std::vector<fs::path> own_versions(const fs::path& file) {
  const Ledger ledger(file, /*will_change=*/false);
  std::vector<fs::path> found;
  for (const Ledger::Entry& each : ledger.entries()) {
    if (each.wanted == file.filename() && holds(ledger.path_of(each), each.stamp))
      found.push_back(ledger.path_of(each));
  }
  return found;
}

bool is_in_ledger(const fs::path& file) { return Ledger(file, /*will_change=*/false).find(file) != nullptr; }

void adopt(const fs::path& file) {
  Ledger ledger(file, /*will_change=*/true);
  ledger.forget(file);
  ledger.add({file.filename(), file.filename(), stamp_of(file)});
  ledger.save();
}

void remove_own(const fs::path& file) {
  for (const fs::path& each : own_versions(file)) {
    Ledger ledger(each, /*will_change=*/true);
    fs::remove(each);
    ledger.forget(each);
    ledger.save();
  }
}

void move_own(const fs::path& from, const fs::path& to) {
  if (is_taken(to)) throw std::system_error(EEXIST, std::generic_category(), to);
  fs::create_directories(to.parent_path());
  fs::rename(from, to);
  if (!is_in_ledger(from)) return;
  Ledger source(from, /*will_change=*/true);
  Ledger target(to, /*will_change=*/true);
  if (const Ledger::Entry* entry = source.find(from))
    target.add({to.filename(), entry->wanted, entry->stamp});
  target.save();
  source.forget(from);
  source.save();
}

}  // namespace freebench
