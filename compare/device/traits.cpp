#include "compare/device/traits.h"

#include <ATen/ops/ones.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <unordered_map>

namespace freebench::compare {
namespace {

/// Some backends refuse it, and some give float32 instead.
bool has_float64(c10::Device device) {
  try {
    return at::ones({1}, at::TensorOptions(at::kDouble).device(device)).scalar_type() == at::kDouble;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

at::ScalarType widest_dtype(c10::Device device) {
  if (device.is_cpu()) return at::kDouble;
  static std::mutex mutex;
  static std::unordered_map<c10::Device, bool> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(device)) known.emplace(device, has_float64(device));
  return known[device] ? at::kDouble : at::kFloat;
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

std::int64_t free_bytes(c10::Device device) {
  if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))) {
    try {
      const c10::CachingDeviceAllocator::DeviceStats stats = allocator->getDeviceStats(device.index());
      return static_cast<std::int64_t>(allocator->getMemoryInfo(device.index()).first) +
             stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
    } catch (const c10::NotImplementedError&) {  // NOLINT(bugprone-empty-catch): then go by the host's
    }
  }
  // Free pages leave out the file cache, which the system gives up on demand.
  const std::int64_t bytes =
      std::max(sysconf(_SC_AVPHYS_PAGES), sysconf(_SC_PHYS_PAGES) * 3 / 4) * sysconf(_SC_PAGESIZE);
  // A container that passes its own limit is killed outright.
  for (const char* file : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::int64_t limit = 0; std::ifstream(file) >> limit) return std::min(bytes, limit / 4 * 3);
  }
  return bytes;
}

}  // namespace freebench::compare
