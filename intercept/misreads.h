// A custom operator may read its operands' bytes without a look at their dtypes. Its wider run is then
// garbage.
#pragma once

#include "intercept/replay.h"

namespace freebench::intercept {

/// Throws Skipped if the operator has been found to misread wider operands in place of these dtypes.
void require_no_misreads(const Replay& replay, at::ScalarType wide);

/// Finds that out, from the first call whose result is finite and not zero, and throws likewise. It waits for
/// a device.
///
/// Where the two results have nothing in common, one is garbage. If rounding has made the program's so, it
/// changes wholly with the last bit of the operands.
void look_for_misreads(const Replay& replay, const at::Tensor& real, const at::Tensor& wide,
                       at::ScalarType wide_dtype);

}  // namespace freebench::intercept
