// Writing results to disk. Each function throws std::system_error.
#pragma once

#include <filesystem>
#include <string_view>

namespace freebench {

/// Creates the folder, and proves that a file can be written in it.
void prepare_folder(const std::filesystem::path& folder);

/// Replaces the file in one move, so that a reader or a crash never meets half of it.
void write_file(const std::filesystem::path& file, std::string_view content);

}  // namespace freebench
