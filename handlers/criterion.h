// When two results differ by too much. docs/method.md states each rule.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "compare/measures.h"
#include "handlers/trial.h"
#include "report/ledger.h"

namespace freebench::handlers {

struct Assessment {
  double error = 0;
  std::optional<Verdict> verdict;  ///< only for a result that fails
};

/// Measures each pair in one pass. The functions below need it done; assess_ratio needs it done `for_ratio`.
void measure(Trial& trial, bool for_ratio, compare::Readout* readout = nullptr);

/// msprobe's rules: the largest elementwise ratio, or the scaled error for a result from the CPU.
/// `learnt_limit` takes the place of the dtype's.
Assessment assess_ratio(const Trial& trial, const ResultPair& pair, std::optional<double> learnt_limit = {});

/// The relative L2 error, against what the dtype's rounding and the perturbation explain, or against
/// `tolerance`.
Assessment assess_calibrated(const Trial& trial, const ResultPair& pair, std::optional<double> tolerance);

/// Assesses each pair, enters the call in the ledger, and returns its largest error.
double enter(Ledger& ledger, const Trial& trial, c10::function_ref<Assessment(const ResultPair&)> assess);

}  // namespace freebench::handlers
