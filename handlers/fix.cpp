// Handler "fix": checks, then writes the better result into the tensors that the real call returned. Those
// keep their dtype, device, aliases and place in the graph, and an in-place operator has still been applied
// once.
#include "handlers/check.h"
#include "intercept/tensors.h"

namespace freebench::handlers {
namespace {

void substitute(Trial& trial) {
  if (!trial.may_substitute) return;
  for (const ResultPair& pair : trial.pairs) intercept::overwrite(pair.actual, pair.reference);
  for (const ResultPair& pair : trial.others) intercept::overwrite(pair.actual, pair.reference);
  if (const intercept::Rows* rows = trial.replay->rows(); rows != nullptr && trial.op->writes)
    rows->write(rows->table, trial.results.front());
  trial.was_substituted = true;
}

const bool kFix =
    add_handler("fix", {.traits = {.substitutes = true}, .make = make_check, .then = substitute});

}  // namespace
}  // namespace freebench::handlers
