// Handler "fix": checks, then writes the better result into the tensors that the real call returned. Those
// keep their dtype, device, aliases and place in the graph, and an in-place operator has still been applied
// once.
#include "handlers/check.h"
#include "intercept/tensors.h"

namespace freebench::handlers {
namespace {

void substitute(CheckedCall& checked) {
  if (!checked.may_substitute) return;
  for (const ResultPair& pair : checked.pairs) intercept::overwrite(pair.actual, pair.reference);
  for (const ResultPair& pair : checked.others) intercept::overwrite(pair.actual, pair.reference);
  if (const intercept::Rows* rows = checked.replay->rows(); rows != nullptr && checked.op->writes)
    rows->write(rows->table, checked.results.front());
  checked.was_substituted = true;
}

const bool kFix = add_handler("fix", {.traits = {.substitutes = true}, .then = substitute});

}  // namespace
}  // namespace freebench::handlers
