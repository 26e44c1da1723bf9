// Writing files safely.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace freebench {

/// Creates the folder `out`, proves that a file can be written in it, and returns its absolute path, since
/// the program may change its working folder. Throws std::invalid_argument.
std::filesystem::path prepare_folder(const std::filesystem::path& out);

/// Replaces the file in one move, so that a reader or a crash never meets half of it. It is for a file that
/// the user has named: see own_files.h for all others. Throws std::system_error.
void write_file(const std::filesystem::path& file, std::string_view content);

/// A new name beside `file`, in which to write what is to become that.
std::filesystem::path draft_for(const std::filesystem::path& file);
/// Returns a draft with this content. Throws std::system_error.
std::filesystem::path write_draft(const std::filesystem::path& file, std::string_view content);
/// Removes the drafts that a process left when it was killed, of the files that match a glob.
void remove_drafts(const std::filesystem::path& folder, const std::string& glob = "*");

/// The first bytes of a file; empty if it cannot be read.
std::string head_of(const std::filesystem::path& file, std::size_t bytes);

/// The entries of a folder, which need not exist, whose names match an extended glob.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder, const std::string& glob);

/// The user's text as a file's name: `/` and `%` are percent-encoded.
std::string as_file_name(const std::string& text);

}  // namespace freebench
