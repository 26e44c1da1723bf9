// Which code measures a pair of tensors.
#pragma once

#include <freebench/export.h>

#include <cstdint>
#include <vector>

#include "compare/kernels.h"

namespace freebench::compare {

/// kAten is written in ATen operations and serves every device; the others are Eigen kernels for host memory.
enum class Route : std::uint8_t { kAten, kBaseline, kAvx2, kAvx512 };

/// The routes that this CPU can run, slowest first.
const std::vector<Route>& available_routes();

/// The fastest one, unless the environment variable FREEBENCH_KERNELS names another.
FREEBENCH_API Route default_route();

const char* name_of(Route route);

/// Null for kAten.
const Kernels* kernels_of(Route route);

}  // namespace freebench::compare
