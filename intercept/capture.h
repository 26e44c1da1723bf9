// While a stream is captured into a graph, freebench does nothing: its own kernels would become part of that
// graph, and a read from the device would break the capture.
#pragma once

#include <c10/core/Device.h>

#include "intercept/hook.h"

namespace freebench::intercept {

bool is_capturing(c10::Device device);

/// On the accelerator of this thread's last call that had one.
bool is_capturing();

/// The same, after taking note of this call's.
bool is_captured(const Call& call);

}  // namespace freebench::intercept
