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
  Fix(const Options& options, Ledger& ledger, Agenda& agenda)
      : check_(make_check(options, ledger, agenda)), ledger_(ledger), agenda_(agenda) {}

  void handle(Trial& trial) override {
    check_->handle(trial);
    if (trial.label.stage == Stage::kBackward) return;  // a vjp's gradients are not the program's
    std::vector<compare::Later<compare::Measures>> moves;
    for (const ResultPair& pair : trial.pairs) {
      moves.push_back(pair.measured);
      intercept::overwrite(pair.actual, pair.reference);
    }
    for (const ResultPair& pair : trial.decisions) intercept::overwrite(pair.actual, pair.reference);
    agenda_.then(*trial.label.op, [this, label = trial.label, dtype = trial.precision->name,
                                   moves = std::move(moves)] {
      double moved = 0;
      for (const auto& move : moves)
        moved = std::max(
            moved, compare::mismatches(move->distance.non_finite) > 0 ? HUGE_VAL : move->distance.relative());
      ledger_.fixed(label, dtype, moved);
    });
  }

 private:
  std::unique_ptr<Handler> check_;
  Ledger& ledger_;
  Agenda& agenda_;
};

}  // namespace

std::unique_ptr<Handler> make_fix(const Options& options, Ledger& ledger, Agenda& agenda) {
  return std::make_unique<Fix>(options, ledger, agenda);
}

}  // namespace freebench::handlers
