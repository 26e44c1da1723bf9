#pragma once

#include <freebench/export.h>

#include <functional>

namespace freebench::intercept {

/// Calls `begin` before each operator of this thread that computes with floating tensors, until this is
/// called again, which `begin` may do. A listener that `begin` adds gets that very call. Null ends it.
FREEBENCH_API void before_first_computation(std::function<void()> begin);

}  // namespace freebench::intercept
