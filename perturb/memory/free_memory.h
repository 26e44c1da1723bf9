// How much memory the job leaves free.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

namespace freebench::perturb {

/// What this process could still allocate: the least that the machine, its rlimits and its cgroups allow.
std::int64_t free_on_host();
/// What `ulimit -v` still allows, which counts mapped files too.
std::int64_t free_addresses();
/// What it holds there, without the pages of files.
std::int64_t resident_on_host();

/// The figures of a device's allocator, in bytes.
struct DeviceUse {
  std::int64_t allocated = 0;
  std::int64_t peak = 0;
};

/// Zeros if the allocator keeps no figures.
DeviceUse use_of(c10::Device device);
/// The most that the allocator could hand out. It asks the driver, which is slow; or goes by the host.
std::int64_t capacity_of(c10::Device device);

}  // namespace freebench::perturb
