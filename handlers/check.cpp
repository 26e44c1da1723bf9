// Compares the two results and leaves the program's alone.
#include "handlers/criterion.h"
#include "handlers/handler.h"
#include "handlers/limits.h"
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
  double error = 0;
  std::vector<Verdict> verdicts;
  for (const ResultPair& pair : trial.pairs) {
    Assessment assessment = assess(pair);
    error = std::max(error, assessment.error);
    if (assessment.verdict) verdicts.push_back(std::move(*assessment.verdict));
  }
  if (!verdicts.empty()) ledger.flag(trial.label, verdicts);
  ledger.computed_in(trial.precision->name, trial.precision->roundoff);
  ledger.checked(trial.label, error);
  return error;
}

std::unique_ptr<Handler> make_check(const Options& options, Ledger& ledger) {
  return std::make_unique<Check>(options, ledger);
}

}  // namespace freebench::handlers
