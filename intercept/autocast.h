// The thread's autocast setting, as a value.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace freebench::intercept {

/// The dtype to which autocast lowers operators on this kind of device; nothing where it is off.
std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device);

/// Turns autocast on for as long as it lives.
class AutocastGuard {
 public:
  AutocastGuard(c10::DeviceType device, c10::ScalarType dtype);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  c10::DeviceType device_;
  c10::ScalarType dtype_before_;
  bool was_on_;
};

/// Returns the previous setting.
bool set_autocast_cache(bool enabled);

}  // namespace freebench::intercept
