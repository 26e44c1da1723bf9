// Compares the two results and leaves the program's alone.
#include "handlers/criterion.h"
#include "handlers/handler.h"
#include "handlers/limits.h"
#include "report/measurement.h"
#include "report/patterns.h"

namespace freebench::handlers {
namespace {

class Check final : public Handler {
 public:
  Check(const Options& options, Ledger& ledger)
      : options_(options), ledger_(ledger), limits_(load_limits(options)) {}

  void handle(const Trial& trial) override {
    const std::optional<double> tolerance = tolerance_for(options_.tolerance, *trial.label.op);
    if (options_.criterion == "calibrated" && limits_.empty()) {
      enter(ledger_, trial,
            [&](const ResultPair& pair) { return assess_calibrated(trial, pair, tolerance); });
      return;
    }
    const auto learnt = limits_.empty() ? limits_.end() : limits_.find(key_of(trial));
    std::optional<double> limit =
        learnt == limits_.end() ? std::nullopt : std::optional(learnt->second.limit);
    if (tolerance) limit = 1 + *tolerance;
    enter(ledger_, trial, [&](const ResultPair& pair) { return assess_ratio(trial, pair, limit); });
  }

 private:
  const Options& options_;
  Ledger& ledger_;
  Limits limits_;
};

}  // namespace

double enter(Ledger& ledger, const Trial& trial, c10::function_ref<Assessment(const ResultPair&)> assess) {
  Measurement measured{.dtype = trial.precision->name, .roundoff = trial.precision->roundoff};
  std::vector<Verdict> verdicts;
  for (const ResultPair& pair : trial.pairs) {
    Assessment assessment = assess(pair);
    const compare::Distance distance =
        assessment.distance ? *assessment.distance : compare::distance(pair.actual, pair.reference);
    measured.include(measurement_of(distance, assessment.error, trial.perturbation,
                                    compare::precision_of(pair.actual.scalar_type()), *trial.precision));
    if (assessment.verdict) verdicts.emplace_back(std::move(*assessment.verdict)).record = trial.record;
  }
  if (!verdicts.empty()) ledger.flag(trial.label, verdicts);
  ledger.checked(trial.label, measured);
  return measured.error;
}

std::unique_ptr<Handler> make_check(const Options& options, Ledger& ledger) {
  return std::make_unique<Check>(options, ledger);
}

}  // namespace freebench::handlers
