// Checks, then writes the better result into the tensors that the real call returned. Those keep their dtype,
// device, aliases and place in the graph, and an in-place operator has still been applied once.
#include <cmath>

#include "compare/measures.h"
#include "handlers/handler.h"
#include "handlers/trial.h"
#include "intercept/tensors.h"

namespace freebench::handlers {
namespace {

class Fix final : public Handler {
 public:
  Fix(const Options& options, Ledger& ledger) : check_(make_check(options, ledger)), ledger_(ledger) {}

  void handle(const Trial& trial) override {
    check_->handle(trial);
    if (trial.label.stage == Stage::kBackward) return;  // a vjp's gradients are not the program's
    double moved = 0;
    for (const ResultPair& pair : trial.pairs) {
      const compare::Distance distance = compare::distance(pair.actual, pair.reference);
      moved = std::max(moved, compare::mismatches(distance.non_finite) > 0 ? HUGE_VAL : distance.relative());
      intercept::overwrite(pair.actual, pair.reference);
    }
    for (const ResultPair& pair : trial.decisions) intercept::overwrite(pair.actual, pair.reference);
    ledger_.fixed(trial.label, trial.precision->name, moved);
  }

 private:
  std::unique_ptr<Handler> check_;
  Ledger& ledger_;
};

}  // namespace

std::unique_ptr<Handler> make_fix(const Options& options, Ledger& ledger) {
  return std::make_unique<Fix>(options, ledger);
}

}  // namespace freebench::handlers
