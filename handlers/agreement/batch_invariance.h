#pragma once

#include "perturb/checked_call.h"
#include "perturb/shadow/twin_run.h"

namespace freebench::handlers {

/// Runs a kernel again with its rows repeated or cut, so that its first result has `other_shape`. Returns
/// whether the rows that both runs have then get other bits, although their twins agree.
bool depends_on_batch(const intercept::Replay& replay, const perturb::TwinRun& run,
                      const perturb::ResultPair& result, at::IntArrayRef other_shape);

}  // namespace freebench::handlers
