#include "compare/device/traits.h"

#include <ATen/ops/ones.h>
#include <c10/core/impl/VirtualGuardImpl.h>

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

}  // namespace freebench::compare
