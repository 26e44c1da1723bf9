// Runs a piece of a program as its own reference.
#pragma once

#include <freebench/export.h>

#include <functional>
#include <string>

namespace freebench::intercept {

/// `work` computes on float64 tensors. Its dtype arguments become float64 too, and each operator that has a
/// reference gives way to that. `was_double` says whether the tensors were float64 in the program.
/// Returns why it was stopped, as Coverage::skipped would say: before an operator that communicates or is
/// unsafe.
FREEBENCH_API std::string run_as_reference(const std::function<void()>& work, bool was_double);

/// For a name such as "aten.linear".
FREEBENCH_API bool has_reference(const std::string& op);

}  // namespace freebench::intercept
