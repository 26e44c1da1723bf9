#pragma once

#include <c10/core/Device.h>
#include <freebench/export.h>

#include <string>

namespace freebench {

/// For a bug report: which code measures on this device, in a few words. It may have to compile and test that
/// first.
FREEBENCH_API std::string measuring_on(c10::Device device);

}  // namespace freebench
