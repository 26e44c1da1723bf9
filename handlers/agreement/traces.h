// What `same` and `isolated` both ask of two traces.
#pragma once

#include "handlers/agreement/tracer.h"
#include "rules/agreement.h"

namespace freebench::handlers {

/// Their results have the same shapes. With `shares_constants` they are runs of one function.
struct TracePair {
  TracePair(const Trace& first, const Trace& second, bool shares_constants);

  const Precision& precision;
  double least;  ///< the least gap that is a mismatch
  rules::Gap gap;
  bool is_identical = true;
};

/// The first call of `traced` that computes values which matter to its distance from `other`, and are in none
/// of the tables.
std::optional<grad::Difference> leaves_at(const Trace& traced, const Trace& other,
                                          std::span<const compare::ValueTable* const> tables);

/// One in `trace` that explains a gap, if that arose at `position`. Null if there is none.
const TrackingGap* tracking_gap_in(const Trace& trace, const Trace& other,
                                   std::optional<grad::Difference> arose, double gap);

/// Throws std::invalid_argument, with the name of the argument, if the repeat explains the gap.
void require_repeat(const Trace& trace, const Trace& repeat, const rules::Gap& gap, const std::string& name);

/// Such as "model.py:12".
std::string line_of(const Place& place);
/// Such as "aten.linear at model.py:12".
std::string call_of(const rules::Kernel& kernel);
PathStep step_of(const char* role, const rules::Kernel& kernel);

/// Without a difference, it goes to the first NaN or the last call, or else to the caller's line.
void flag_at(Context& context, const Trace& trace, const std::optional<grad::Difference>& difference,
             Verdict verdict);

}  // namespace freebench::handlers
