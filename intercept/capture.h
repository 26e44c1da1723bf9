#pragma once

#include <c10/core/Device.h>

namespace freebench::intercept {

/// Whether the device's current stream is being captured into a graph. A second run would become part of that
/// graph, and a read from the device would break the capture.
bool is_capturing(c10::Device device);

}  // namespace freebench::intercept
