#include "perturb/memory/free_memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>

namespace freebench::perturb {
namespace {

/// The number after `name` in one of the kernel's tables.
std::optional<std::int64_t> entry_of(const std::filesystem::path& table, std::string_view name) {
  std::ifstream lines(table);
  for (std::string word; lines >> word; lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (std::int64_t number = 0; word == name && lines >> number) return number;
  }
  return std::nullopt;
}

std::int64_t own_bytes(std::string_view name) {
  return 1024 * entry_of("/proc/self/status", name).value_or(0);
}

std::int64_t free_within(decltype(RLIMIT_AS) resource, std::string_view counted) {
  rlimit limit{};
  const bool has_limit = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return has_limit ? static_cast<std::int64_t>(limit.rlim_cur) - own_bytes(counted) : INT64_MAX;
}

std::optional<std::int64_t> number_in(const std::filesystem::path& file) {
  std::int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

/// One that has a limit. A process that passes it is killed outright.
struct Cgroup {
  std::filesystem::path folder;
  bool is_unified;

  [[nodiscard]] std::optional<std::int64_t> limit() const {
    return number_in(folder / (is_unified ? "memory.max" : "memory.limit_in_bytes"));
  }
  /// Without the cache of files, which the system gives up on demand.
  [[nodiscard]] std::int64_t used() const {
    std::int64_t bytes =
        number_in(folder / (is_unified ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    for (const std::string name : {"active_file", "inactive_file"})
      bytes -= entry_of(folder / "memory.stat", is_unified ? name : "total_" + name).value_or(0);
    return bytes;
  }
};

/// This process's, and those above them.
std::vector<Cgroup> limited_cgroups() {
  const std::int64_t of_machine = 1024 * entry_of("/proc/meminfo", "MemTotal:").value_or(0);
  std::vector<Cgroup> found;
  std::ifstream lines("/proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    const bool is_unified = line.starts_with("0::");
    if (!is_unified && line.find(":memory:") == std::string::npos) continue;
    Cgroup group{is_unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory", is_unified};
    for (const auto& name : std::filesystem::path(line.substr(line.find('/')))) {
      group.folder /= name.relative_path();
      if (group.limit().value_or(of_machine) < of_machine) found.push_back(group);
    }
  }
  return found;
}

std::optional<c10::CachingDeviceAllocator::DeviceStats> figures_of(c10::Device device) try {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  return allocator != nullptr ? std::optional(allocator->getDeviceStats(device.index())) : std::nullopt;
} catch (const c10::Error&) {
  return std::nullopt;  // an allocator that the program has plugged in need keep none
}

}  // namespace

std::int64_t free_addresses() { return free_within(RLIMIT_AS, "VmSize:"); }

std::int64_t free_on_host() {
  std::int64_t bytes = 1024 * entry_of("/proc/meminfo", "MemAvailable:").value_or(0);
  bytes = std::min({bytes, free_within(RLIMIT_DATA, "VmData:"), free_addresses()});
  static const std::vector<Cgroup> groups = limited_cgroups();
  for (const Cgroup& group : groups) {
    if (const std::optional<std::int64_t> limit = group.limit())
      bytes = std::min(bytes, *limit - group.used());
  }
  return std::max<std::int64_t>(bytes, 0);
}

std::int64_t resident_on_host() { return own_bytes("RssAnon:"); }

DeviceUse use_of(c10::Device device) {
  const auto figures = figures_of(device);
  return figures ? DeviceUse{figures->allocated_bytes[0].current, figures->allocated_bytes[0].peak}
                 : DeviceUse();
}

std::int64_t capacity_of(c10::Device device) {
  const auto figures = figures_of(device);
  try {
    if (figures) {
      auto& allocator = dynamic_cast<c10::DeviceAllocator&>(*c10::GetAllocator(device.type()));
      return static_cast<std::int64_t>(allocator.getMemoryInfo(device.index()).first) +
             figures->reserved_bytes[0].current;
    }
  } catch (const c10::NotImplementedError&) {  // NOLINT(bugprone-empty-catch): such a device shares the
                                               // host's memory
  }
  return free_on_host() + use_of(device).allocated;
}

}  // namespace freebench::perturb
