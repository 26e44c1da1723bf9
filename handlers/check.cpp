// Compares the two results and leaves the program's alone.
#include "handlers/criterion.h"
#include "handlers/handler.h"

namespace freebench::handlers {
namespace {

class Check final : public Handler {
 public:
  explicit Check(Ledger& ledger) : ledger_(ledger) {}

  void handle(const Trial& trial) override {
    double error = 0;
    std::optional<Verdict> worst;
    for (const ResultPair& pair : trial.pairs) {
      Assessment assessment = assess_ratio(trial, pair);
      error = std::max(error, assessment.error);
      if (assessment.verdict && (!worst || assessment.verdict->error > worst->error)) {
        worst = std::move(assessment.verdict);
      }
    }
    if (worst) ledger_.flag(trial.label, *worst);
    ledger_.checked(trial.label, error);
  }

 private:
  Ledger& ledger_;
};

}  // namespace

std::unique_ptr<Handler> make_check(const Options& /*options*/, Ledger& ledger) {
  return std::make_unique<Check>(ledger);
}

}  // namespace freebench::handlers
