#include "common/files.h"

#include <unistd.h>

#include <boost/algorithm/string/replace.hpp>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

namespace freebench {

namespace fs = std::filesystem;

namespace {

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

void write_file(const fs::path& file, std::string_view content) {
  if (file.has_parent_path()) fs::create_directories(file.parent_path());
  const fs::path draft = file.string() + '.' + unique_suffix() + ".part";
  std::ofstream stream(draft, std::ios::binary);
  stream << content;
  stream.close();
  if (!stream) {
    const int cause = errno;
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw std::system_error(cause, std::generic_category(), file.string());
  }
  fs::rename(draft, file);
}

}  // namespace freebench
