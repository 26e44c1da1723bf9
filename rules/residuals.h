// A program that compares two results, as in `(a - b).abs().max() < 1e-5`, cancels on purpose. The numbers
// are those of a real fault, so the two are told apart by what becomes of the difference.
#pragma once

#include "rules/observation.h"

namespace freebench::rules {

/// For a result that has a cause. Sets its `is_residual`.
inline void follow_residual(const Observation& seen, const ErrorState* carrier, ErrorState& state) {
  const Operator& op = *seen.kernel->op;
  const Cause& cause = *state.cause;
  if (seen.kernel->label.stage == Stage::kBackward) return;
  if (cause.amplified_at == seen.kernel) {
    state.is_residual = op.is(Family::kAdds) && cause.kind == Kind::kCancellation;
  } else if (carrier != nullptr && carrier->is_residual && carrier->cause == state.cause) {
    const bool adds_zeros = op.is(Family::kAdds) && state.norm == carrier->norm;
    const bool scales = op.is(Family::kScales) || op.is(Family::kClamps) || op.is(Family::kMagnitudes);
    const bool reduces = (op.is(Family::kSums) || op.is(Family::kRanges)) && seen.inputs.size() == 1;
    state.is_residual = state.count <= carrier->count && (adds_zeros || scales || reduces);
  }
  state.is_residual = state.is_residual && state.is_finite();
}

/// What backward reads is trained on, as an L1 loss is.
inline void mark_used_in_backward(const Observation& seen) {
  if (seen.kernel->label.stage != Stage::kBackward) return;
  for (const ErrorState* input : seen.inputs) {
    if (input->cause) input->cause->is_used = true;
  }
}

}  // namespace freebench::rules
