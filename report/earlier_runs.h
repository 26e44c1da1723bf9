// A run never replaces the files of an earlier one: it moves them to `out`/earlier/N.
#pragma once

#include <filesystem>
#include <vector>

namespace freebench {

/// Moves `paths`, which lie within `out`, to the same places in a folder of `out`/earlier. With `may_join`,
/// that is the newest one if none of them is there yet. Throws std::system_error.
void set_aside(const std::filesystem::path& out, const std::vector<std::filesystem::path>& paths,
               bool may_join);

}  // namespace freebench
