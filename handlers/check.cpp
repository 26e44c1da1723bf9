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
  Check(const Options& options, Ledger& ledger, Agenda& agenda)
      : options_(options),
        ledger_(ledger),
        agenda_(agenda),
        limits_(load_limits(options)),
        by_ratio_(options.criterion == "ratio" || !limits_.empty()) {}

  void handle(Trial& trial) override {
    measure(trial, by_ratio_, agenda_.readout());
    if (!agenda_.defers()) return judge(trial);
    Trial kept = trial;
    for (ResultPair& pair : kept.pairs) pair.actual = pair.reference = at::Tensor();
    kept.decisions.clear();
    kept.record = nullptr;
    kept.against_cpu = nullptr;
    agenda_.then(*trial.label.op, [this, kept = std::move(kept)] {
      if (std::ranges::any_of(kept.changes, &perturb::Altered::was_too_small))
        throw Skipped{Skip::kNothingToPerturb};
      judge(kept);
    });
  }

 private:
  void judge(const Trial& trial) {
    const std::optional<double> tolerance = tolerance_for(options_.tolerance, *trial.label.op);
    if (!by_ratio_) {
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

  const Options& options_;
  Ledger& ledger_;
  Agenda& agenda_;
  Limits limits_;
  bool by_ratio_;
};

}  // namespace

double enter(Ledger& ledger, const Trial& trial, c10::function_ref<Assessment(const ResultPair&)> assess) {
  Measurement measured{.dtype = trial.precision->name, .roundoff = trial.precision->roundoff};
  std::vector<Verdict> verdicts;
  for (const ResultPair& pair : trial.pairs) {
    Assessment assessment = assess(pair);
    measured.include(measurement_of(pair.measured->distance, assessment.error, trial.perturbation(),
                                    *pair.precision, *trial.precision));
    if (assessment.verdict) verdicts.emplace_back(std::move(*assessment.verdict)).record = trial.record;
  }
  if (!verdicts.empty()) ledger.flag(trial.label, verdicts);
  ledger.checked(trial.label, measured);
  return measured.error;
}

std::unique_ptr<Handler> make_check(const Options& options, Ledger& ledger, Agenda& agenda) {
  return std::make_unique<Check>(options, ledger, agenda);
}

}  // namespace freebench::handlers
