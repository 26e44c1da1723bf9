#include "common/files.h"

#include <fnmatch.h>
#include <unistd.h>

#include <boost/algorithm/string/replace.hpp>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

namespace freebench {

namespace fs = std::filesystem;

namespace {

constexpr const char* kDraft = ".freebench-draft";

/// Ranks on several machines may share a folder and a process number.
std::string unique_suffix() {
  return std::to_string(getpid()) + '-' + std::to_string(std::random_device()());
}

}  // namespace

fs::path prepare_folder(const fs::path& out) {
  try {
    fs::path folder = fs::absolute(out);
    const fs::path probe = folder / (".probe" + unique_suffix());
    write_file(probe, "x");
    fs::remove(probe);
    return folder;
  } catch (const std::system_error& error) {
    throw std::invalid_argument("out: cannot write in '" + out.string() + "' (" + error.code().message() +
                                "); choose another folder");
  }
}

std::string as_file_name(const std::string& text) {
  return boost::replace_all_copy(boost::replace_all_copy(text, "%", "%25"), "/", "%2F");
}

fs::path draft_for(const fs::path& file) {
  if (file.has_parent_path()) fs::create_directories(file.parent_path());
  return file.string() + '.' + unique_suffix() + kDraft;
}

fs::path write_draft(const fs::path& file, std::string_view content) {
  fs::path draft = draft_for(file);
  std::ofstream stream(draft, std::ios::binary);
  stream << content;
  stream.close();
  if (!stream) {
    const int cause = errno;
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw std::system_error(cause, std::generic_category(), file.string());
  }
  return draft;
}

void write_file(const fs::path& file, std::string_view content) {
  fs::rename(write_draft(file, content), file);
}

void remove_drafts(const fs::path& folder, const std::string& glob) {
  for (const fs::path& draft : entries_of(folder, glob + kDraft)) fs::remove(draft);
}

std::string head_of(const fs::path& file, std::size_t bytes) {
  std::string head(bytes, '\0');
  head.resize(std::ifstream(file, std::ios::binary).read(head.data(), std::ssize(head)).gcount());
  return head;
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

}  // namespace freebench
