// Ratio limits by operator, stage and dtype.
#pragma once

#include <freebench/options.h>
#include <freebench/report.h>

#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "handlers/trial.h"

namespace freebench::handlers {

using LimitKey = std::tuple<std::string, std::string, std::string>;
using Limits = std::map<LimitKey, LearntLimit>;

inline LimitKey key_of(const Trial& trial) {
  return {*trial.label.op, name_of(trial.label.stage), std::string(trial.precision->name)};
}

/// Those in the report that `options.limits` names; none if it names none.
inline Limits load_limits(const Options& options) {
  Limits limits;
  if (options.limits.empty()) return limits;
  try {
    for (const LearntLimit& each : read_report(options.limits).limits)
      limits[{each.api, each.stage, each.dtype}] = each;
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(std::string("limits: ") + error.what());
  }
  if (limits.empty())
    throw std::invalid_argument("limits: '" + options.limits +
                                "' holds no limits; name a run with handler preheat");
  return limits;
}

}  // namespace freebench::handlers
