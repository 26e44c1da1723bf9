#include "handlers/explain.h"

#include <array>

#include "compare/range.h"

namespace freebench::handlers {
namespace {

Kind kind_of(const Trial& trial, const ResultPair& pair, const compare::NonFinite& counts) {
  if (trial.expectation == Expectation::kIdentical) return Kind::kNondeterministic;
  if (trial.expectation == Expectation::kNearby) return Kind::kIllConditioned;
  const compare::Distance& distance = pair.measured->distance;
  const bool beyond = distance.largest > pair.precision->largest;
  if (counts.infinite > 0 || beyond) return Kind::kOverflow;
  if (compare::mismatches(counts) > 0) return Kind::kNan;
  if (compare::is_mostly_underflow(distance, pair.actual, pair.reference)) return Kind::kUnderflow;
  return c10::isReducedFloatingType(trial.precision->dtype) ? Kind::kRounding : Kind::kInaccurateKernel;
}

}  // namespace

std::string describe_mismatches(const compare::NonFinite& counts, std::int64_t size) {
  const std::string of = " of " + std::to_string(size) + " values are ";
  if (counts.nan > 0) return std::to_string(counts.nan) + of + "NaN";
  if (counts.infinite > 0) return std::to_string(counts.infinite) + of + "infinite";
  if (counts.reference_only > 0) return std::to_string(counts.reference_only) + of + "finite";
  return {};
}

Verdict explain(const Trial& trial, const ResultPair& pair, const compare::NonFinite& counts, double error,
                double limit, const std::string& measured) {
  constexpr std::array kSecondRuns{"a repeat", "a run on perturbed inputs", "a wider run",
                                   "a run on the CPU"};
  const std::string second_run = kSecondRuns.at(static_cast<std::size_t>(trial.expectation));
  const std::string mismatches = describe_mismatches(counts, pair.measured->distance.count);
  return {.kind = kind_of(trial, pair, counts),
          .error = error,
          .limit = limit,
          .dtype = trial.precision->name,
          .shape = {pair.shape.begin(), pair.shape.end()},
          .evidence = (pair.input.empty() ? "" : "Gradient of " + pair.input + ". ") +
                      (mismatches.empty() ? "Against " + second_run + ", " + measured
                                          : mismatches + ", but not in " + second_run) +
                      '.',
          .index = pair.index,
          .input = pair.input};
}

}  // namespace freebench::handlers
