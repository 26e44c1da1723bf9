#include "report/files.h"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

namespace freebench {

namespace fs = std::filesystem;

fs::path prepare_folder(const fs::path& out) {
  try {
    fs::path folder = fs::absolute(out);
    const fs::path probe = folder / (".probe" + std::to_string(getpid()));
    write_file(probe, "x");
    fs::remove(probe);
    return folder;
  } catch (const std::system_error& error) {
    throw std::invalid_argument("out: cannot write in '" + out.string() + "' (" + error.code().message() +
                                "); choose another folder");
  }
}

void write_file(const fs::path& file, std::string_view content) {
  if (file.has_parent_path()) fs::create_directories(file.parent_path());
  const fs::path draft = file.string() + '.' + std::to_string(getpid()) + ".part";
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
