#include "rules/propagation.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "rules/diagnosis.h"
#include "rules/quantization.h"
#include "rules/tolerance.h"
#include "rules/trail.h"

namespace freebench::rules {
namespace {

/// What a result takes over from all of its inputs.
ErrorState inherited_from(std::span<const ErrorState* const> inputs, const Precision* precision) {
  ErrorState state{.precision = precision};
  for (const ErrorState* input : inputs) {
    state.explained = std::max(state.explained, input->explained);
    state.precision = coarser(state.precision, input->precision);
    state.has_dtypes_constant = state.has_dtypes_constant || input->has_dtypes_constant;
  }
  return state;
}

/// Tells the tracker of a result that is not finite. The twins do not measure an infinity's sign: one that
/// they share may be a mask.
StorageState follow_non_finite(const Observation& seen, NanSource source, NanOrigins& origins) {
  const NonFinite& counts = seen.distance.non_finite;
  ScannedCall call{.label = seen.kernel->label, .op = seen.kernel->op};
  for (const ErrorState* input : seen.inputs) {
    if (input->non_finite.origin) call.tensors.push_back({std::make_shared<StorageState>(input->non_finite)});
  }
  Extremes values{.below = HUGE_VAL, .has_nan = counts.nan + counts.shared_nan > 0};
  if (counts.infinite > 0) values.above = HUGE_VAL;
  call.tensors.push_back({.storage = std::make_shared<StorageState>(),
                          .values = values,
                          .precision = &seen.own,
                          .is_result = true,
                          .covers_storage = true,
                          .source = source});
  origins.add(call);
  return *call.tensors.back().storage;
}

void propagate_non_finite(const Observation& seen, PendingFindings& pending, ErrorState& state) {
  const bool is_shared = seen.distance.non_finite.nan + seen.distance.non_finite.infinite == 0;
  const bool has_cause = std::ranges::any_of(seen.inputs, &ErrorState::is_wrongly_infinite);
  const InputValues given = is_shared && !has_cause ? input_values_of(seen) : InputValues();
  // What a call overwrites is not measured, unless it has a twin.
  const bool may_hold_nan =
      is_shared && state.has_nan &&
      (given.nan || (seen.kernel->op->writes && seen.inputs.size() < seen.experiments.operand_count()));
  const bool may_be_given = may_hold_nan || given.infinity;
  NanSource source = given.nan ? NanSource::kBatch : NanSource::kComputed;
  if (given.as_constant || (given.infinity && !state.has_nan)) source = NanSource::kConstant;
  if (may_be_given && !given.as_constant && pending.has_received) source = NanSource::kOtherRank;
  state.non_finite = follow_non_finite(seen, source, pending.origins);
  const std::shared_ptr<NanOrigin>& origin = state.non_finite.origin;
  state.cause = origin->cause.lock();
  if (state.cause) return;
  if ((may_hold_nan && pending.has_reported_non_finite()) ||
      (may_be_given && state.has_nan && pending.leaves_given))
    return;

  std::optional<Cause> cause = is_shared ? diagnose_shared(seen, given) : diagnose_non_finite(seen);
  if (!cause) return;
  cause->is_shared = is_shared;
  cause->is_of_range = cause->is_of_range || (seen.is_range && cause->origin == seen.kernel);
  if (!cause->excuse.empty()) return void(pending.add(std::move(*cause)));
  cause->is_own = !may_hold_nan && cause->origin == seen.kernel;
  cause->non_finite = origin;
  origin->cause = state.cause = pending.add(std::move(*cause));
}

void follow_underflow(const Observation& seen, ErrorState& state) {
  if (seen.distance.flushed == 0 && !seen.kernel->op->is(Family::kScales)) return;
  const auto earlier =
      std::ranges::find_if(seen.inputs, [](const ErrorState* input) { return input->flushed_at != nullptr; });
  if (seen.distance.flushed > 0) state.flushed_at = seen.kernel;
  if (earlier != seen.inputs.end()) state.flushed_at = (*earlier)->flushed_at;
}

/// A program that compares two results, as in `(a - b).abs().max() < 1e-5`, cancels on purpose. The numbers
/// are those of a real fault, so the two are told apart by what becomes of the difference.
void follow_residual(const Observation& seen, Link& link, ErrorState& state) {
  const Operator& op = *seen.kernel->op;
  if (seen.kernel->label.stage == Stage::kBackward || !state.is_finite()) return;
  const auto input = std::ranges::find_if(seen.inputs, [&](const ErrorState* each) {
    const auto has_most = [&](const Source& source) {
      return source.link == each->trail && source.weight >= kMajority;
    };
    return each->residual && std::ranges::any_of(link.sources, has_most);
  });
  if (input != seen.inputs.end() && state.count <= (*input)->count) {
    const bool adds_zeros = op.is(Family::kAdds) && state.norm == (*input)->norm;
    const bool scales = op.is(Family::kScales) || op.is(Family::kClamps) || op.is(Family::kMagnitudes);
    const bool reduces = (op.is(Family::kSums) || op.is(Family::kRanges)) && seen.inputs.size() == 1;
    if (adds_zeros || scales || reduces) state.residual = (*input)->residual;
    state.is_magnitude = state.residual && ((*input)->is_magnitude || op.is(Family::kAbsolutes));
  }
  if (!state.residual && op.is(Family::kAdds) && link.cancels)
    link.residual = state.residual = std::make_shared<Residual>();
}

}  // namespace

ErrorState propagate(const Observation& seen, PendingFindings& pending) {
  const Distance& distance = seen.distance;
  const NonFinite& counts = distance.non_finite;
  ErrorState state = inherited_from(seen.inputs, seen.kernel->precision);
  // An infinite relative error is kept for NaNs and infinities.
  state.error =
      std::min(finite_error(distance.of_whole()), static_cast<double>(std::numeric_limits<float>::max()));
  state.absolute = distance.error;
  state.norm = distance.reference;
  state.rest_error = distance.rest.relative();
  state.count = distance.count;
  state.wide = &seen.wide;
  state.has_nan = counts.nan + counts.shared_nan > 0;
  state.has_infinity = counts.infinite + counts.shared_infinite > 0;
  if (seen.quantizer != nullptr) state.explained = std::hypot(state.explained, seen.quantizer->explained);
  follow_underflow(seen, state);

  if (!state.is_finite()) propagate_non_finite(seen, pending, state);
  for (const ErrorState* input : seen.inputs) {
    if (state.is_finite() && input->non_finite.origin) input->non_finite.origin->was_harmless = true;
  }
  if (seen.quantizer != nullptr && state.cause) blame_scale(*state.cause);

  const std::shared_ptr<Link> link = link_of(seen, state);
  state.trail = link;
  if (state.error > default_tolerance(*state.precision) && state.error > kAboveFloor * link->came_in &&
      link->own < kMajority)
    link->magnifies_underflow_at = underflow_behind(seen);
  follow_residual(seen, *link, state);
  return state;
}

bool are_near_ties(std::int64_t flips) { return static_cast<double>(flips) < kFewValues; }

ErrorState propagate_decision(const KernelRef& kernel, std::span<const ErrorState* const> inputs,
                              double share) {
  ErrorState state = inherited_from(inputs, kernel->precision);
  const auto earlier =
      std::ranges::find_if(inputs, [](const ErrorState* input) { return input->decision != nullptr; });
  state.error = share;
  state.trail = link_of_choices(kernel, inputs, share);
  state.decision = earlier != inputs.end() ? (*earlier)->decision : kernel;
  state.flipped = earlier != inputs.end() ? (*earlier)->flipped : share;
  return state;
}

}  // namespace freebench::rules
