// The mapping of `freebench compare`.
#include <freebench/comparison.h>

#include "config/settings.h"

namespace freebench {

std::vector<std::pair<std::string, std::string>> load_renames(const std::filesystem::path& file) {
  std::vector<std::pair<std::string, std::string>> renames;
  for (const Setting& entry : Setting::load(file, "mapping").entries())
    entry.read(renames.emplace_back(entry.name(), "").second);
  return renames;
}

}  // namespace freebench
