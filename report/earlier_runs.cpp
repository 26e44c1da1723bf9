#include "report/earlier_runs.h"

#include <algorithm>

#include "common/files.h"
#include "common/own_files.h"

namespace freebench {

namespace fs = std::filesystem;

void set_aside(const fs::path& out, const std::vector<fs::path>& paths, bool may_join) {
  if (paths.empty()) return;
  int number = 0;
  for (const fs::path& each : entries_of(out / "earlier", "+([0-9])")) {
    if (const std::string name = each.filename(); name.size() < 9) number = std::max(number, std::stoi(name));
  }
  const auto target_of = [&](const fs::path& path) {
    return out / "earlier" / std::to_string(number) / path.lexically_relative(out);
  };
  const auto is_taken = [&](const fs::path& path) { return fs::exists(target_of(path)); };
  if (number == 0 || !may_join || is_taken(out / "report.json") || std::ranges::any_of(paths, is_taken))
    ++number;
  for (const fs::path& path : paths) {
    move_own(path, target_of(path));
    std::error_code not_empty;
    for (fs::path folder = path.parent_path(); folder != out && fs::remove(folder, not_empty);)
      folder = folder.parent_path();
  }
}

}  // namespace freebench
