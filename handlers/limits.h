// Ratio limits by operator, stage and dtype.
#pragma once

#include <freebench/options.h>
#include <freebench/report.h>

#include <map>
#include <string>
#include <tuple>

#include "handlers/trial.h"
#include "report/files.h"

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
  for (const LearntLimit& each : read_limits(options.limits))
    limits[{each.api, each.stage, each.dtype}] = each;
  return limits;
}

}  // namespace freebench::handlers
