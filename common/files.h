// Writing files safely.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace freebench {

/// Creates the folder `out`, proves that a file can be written in it, and returns its absolute path, since
/// the program may change its working folder. Throws std::invalid_argument.
std::filesystem::path prepare_folder(const std::filesystem::path& out);

/// Replaces the file in one move, so that a reader or a crash never meets half of it. Throws
/// std::system_error.
void write_file(const std::filesystem::path& file, std::string_view content);

/// The user's text as a file's name: `/` and `%` are percent-encoded.
std::string as_file_name(const std::string& text);

}  // namespace freebench
