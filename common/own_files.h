// Note [Whose file is it]
// freebench replaces, moves and removes only the files that it wrote and that have not changed since. So each
// folder has a ledger, `.freebench`, of their sizes and checksums. Where a name belongs to anything else,
// freebench takes a numbered one: report.1.json for report.json.
//
// All of these throw std::system_error. Several processes may use one folder.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace freebench {

/// The file itself for 0.
std::filesystem::path numbered(const std::filesystem::path& file, int number);

/// Returns the name that it took.
std::filesystem::path write_own(const std::filesystem::path& file, std::string_view content);
/// The same for content that lies in a draft_for(file).
std::filesystem::path keep_own(const std::filesystem::path& draft, const std::filesystem::path& file);

/// The name that write_own(file) took last; `file` if there is none.
std::filesystem::path find_own(const std::filesystem::path& file);
/// All that write_own(file) has left and that are unchanged.
std::vector<std::filesystem::path> own_versions(const std::filesystem::path& file);
/// Whether the ledger has ever heard of it, even if it has changed since.
bool is_in_ledger(const std::filesystem::path& file);

/// Enters a file that is known to be freebench's, as it is now.
void adopt(const std::filesystem::path& file);
/// Removes own_versions(file).
void remove_own(const std::filesystem::path& file);
/// Renames a file or a folder, whose entry in the ledger goes with it. The target must not exist.
void move_own(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace freebench
