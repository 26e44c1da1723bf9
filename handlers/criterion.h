// When two results differ by too much. docs/method.md states each rule.
#pragma once

#include <optional>

#include "compare/measures.h"
#include "handlers/trial.h"
#include "report/verdict.h"

namespace freebench::handlers {

struct Assessment {
  double error = 0;
  std::optional<Verdict> verdict;  ///< only for a result that fails
};

/// msprobe's rules: the largest elementwise ratio, or the scaled error for a result from the CPU.
Assessment assess_ratio(const Trial& trial, const ResultPair& pair);

}  // namespace freebench::handlers
