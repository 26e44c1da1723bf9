// When one call's two results differ by too much. docs/method.md states each criterion.
#pragma once

#include <freebench/expectation.h>

#include <functional>
#include <optional>
#include <span>

#include "common/measures.h"
#include "common/operator.h"
#include "common/precision.h"
#include "rules/verdict.h"

namespace freebench::rules {

/// One result of one operator, measured against that of its second run.
struct Comparison {
  const Operator& op;
  Stage stage;
  Expectation expectation;
  const Precision& call;  ///< the coarsest that the real call used
  const Precision& own;   ///< of the result
  const Measures& measured;
  double perturbation = 0;     ///< the largest relative change of an input
  double typical_beside = 0;   ///< the root mean square of the call's largest other result
  bool rounds_inputs = false;  ///< autocast has lowered them within the call
  std::function<bool()> is_mostly_underflow;
  bool adds_in_any_order = false;  ///< so a repeat may differ by its roundings
};

struct Assessment {
  double error = 0;
  std::optional<Verdict> verdict;  ///< only for a result that fails; it has no dtype or shape yet
};

/// The relative L2 error, against what the dtype's rounding and the perturbation explain, or against
/// `tolerance`.
Assessment assess_calibrated(const Comparison& result, std::optional<double> tolerance);

/// msprobe's rules: the largest elementwise ratio, or the scaled error for a result from the CPU.
/// `learnt_limit` takes the place of the dtype's.
Assessment assess_ratio(const Comparison& result, std::optional<double> learnt_limit = {});
/// Smaller magnitudes count as this in the ratio.
double ratio_floor(Stage stage, const Precision& reference);

/// After a step of preheat, in which calls with these ratios agreed with the CPU, or did not.
void adjust_limit(LearntLimit& learnt, const Precision& precision, std::span<const double> agreeing,
                  std::span<const double> disagreeing);

/// For a 16-bit sum of `count` values over ranks. `came_in` is the error that this rank's share already had.
std::optional<Verdict> assess_reduction(const ReductionLoss& loss, const Precision& precision,
                                        std::int64_t count, double came_in, std::optional<double> tolerance);

}  // namespace freebench::rules
