#include "intercept/autocast.h"

#include <ATen/autocast_mode.h>

namespace freebench::intercept {

namespace autocast = at::autocast;

std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device) {
  if (!autocast::is_autocast_available(device) || !autocast::is_autocast_enabled(device)) return std::nullopt;
  return autocast::get_autocast_dtype(device);
}

AutocastGuard::AutocastGuard(c10::DeviceType device, c10::ScalarType dtype)
    : device_(device),
      dtype_before_(autocast::get_autocast_dtype(device)),
      was_on_(autocast::is_autocast_enabled(device)) {
  autocast::set_autocast_dtype(device, dtype);
  autocast::set_autocast_enabled(device, true);
}

AutocastGuard::~AutocastGuard() {
  autocast::set_autocast_enabled(device_, was_on_);
  autocast::set_autocast_dtype(device_, dtype_before_);
}

bool set_autocast_cache(bool enabled) {
  const bool before = autocast::is_autocast_cache_enabled();
  autocast::set_autocast_cache_enabled(enabled);
  return before;
}

}  // namespace freebench::intercept
