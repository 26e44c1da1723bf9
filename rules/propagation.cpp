#include "rules/propagation.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "rules/diagnosis.h"
#include "rules/exemptions.h"
#include "rules/quantization.h"
#include "rules/residuals.h"
#include "rules/runs.h"
#include "rules/shares.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

/// The most calls in one iteration of a loop that is recognised.
constexpr int kLongestIteration = 512;

/// The inputs that matter most.
struct Sources {
  explicit Sources(std::span<const ErrorState* const> inputs) {
    const auto worse = [](const ErrorState* held, const ErrorState* other) {
      return held == nullptr || other->error > held->error ? other : held;
    };
    for (const ErrorState* input : inputs) {
      ordinary = std::max(ordinary, input->ordinary);
      precision = coarser(precision, input->precision);
      if (input->is_noise) {
        noise = worse(noise, input);
      } else if (input->cause && !input->is_finite() && std::isinf(input->cause->peak)) {
        if (non_finite == nullptr || (input->has_nan && !non_finite->has_nan)) non_finite = input;
      } else if (input->cause) {
        tainted = worse(tainted, input);
      }
      if (input->quantizer && (!quantizer || is_worse(*input->quantizer, *quantizer)))
        quantizer = input->quantizer;
      if (input->decision) decision = worse(decision, input);
      if (!input->is_noise) largest = worse(largest, input);
    }
    // A grave error is judged by the precision of the data that it taints, not by that in which it arose.
    const auto is_sound = [](const ErrorState* input) {
      return !input->cause && static_cast<double>(input->count) >= kLeastData;
    };
    if (tainted == nullptr || tainted->error <= default_tolerance(*tainted->precision) ||
        std::ranges::none_of(inputs, is_sound))
      return;
    ordinary = 0;
    precision = nullptr;
    for (const ErrorState* input : inputs) {
      if (input->cause) continue;
      ordinary = std::max(ordinary, input->ordinary);
      precision = coarser(precision, input->precision);
    }
  }

  [[nodiscard]] const ErrorState* carrier() const { return non_finite != nullptr ? non_finite : tainted; }

  double ordinary = 0;
  const Precision* precision = nullptr;
  const ErrorState* largest = nullptr;     // error
  const ErrorState* tainted = nullptr;     // with a cause, and finite
  const ErrorState* non_finite = nullptr;  // with a cause for that
  const ErrorState* noise = nullptr;
  const ErrorState* decision = nullptr;
  std::shared_ptr<const Quantizer> quantizer;
};

Loop advance(const Observation& seen, double error) {
  const Loop* oldest = nullptr;
  for (const ErrorState* input : seen.inputs) {
    const auto age = [](const Loop& each) {
      return std::tuple(each.iterations, each.patience, each.since_mark);
    };
    if (input->loop.mark && (oldest == nullptr || age(input->loop) > age(*oldest))) oldest = &input->loop;
  }
  Loop loop = oldest != nullptr ? *oldest : Loop();
  const Kernel& here = *seen.kernel;
  if (loop.mark && loop.mark->op == here.op && loop.mark->label.place == here.label.place &&
      loop.mark->label.stage == here.label.stage) {
    ++loop.iterations;
    loop.since_mark = 0;
  } else if (!loop.mark || ++loop.since_mark > loop.patience) {
    loop = {.mark = seen.kernel,
            .patience = std::min(2 * loop.patience, kLongestIteration),
            .first_error = error};
  }
  if (seen.absorbs) loop.absorbed_at = seen.kernel;
  return loop;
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

void propagate_non_finite(const Observation& seen, const Sources& sources, PendingFindings& pending,
                          ErrorState& state) {
  const bool is_shared = seen.distance.non_finite.nan + seen.distance.non_finite.infinite == 0;
  const InputValues given =
      is_shared && sources.non_finite == nullptr ? input_values_of(seen) : InputValues();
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
  if ((state.cause = origin->cause.lock())) return;
  if ((may_hold_nan && pending.has_reported_non_finite()) ||
      (may_be_given && state.has_nan && pending.leaves_given))
    return;

  const bool is_grave =
      sources.tainted != nullptr && sources.tainted->error > pending.tolerance(*sources.tainted);
  if (std::optional<Cause> cause = is_shared
                                       ? diagnose_shared(seen, given)
                                       : diagnose_non_finite(seen, is_grave ? sources.tainted : nullptr)) {
    cause->is_shared = is_shared;
    if (!cause->excuse.empty()) return void(pending.add(std::move(*cause)));
    cause->is_own = !may_hold_nan && cause->origin == seen.kernel;
    state.cause = pending.add(std::move(*cause));
  } else if (is_grave && !is_shared) {
    state.cause = sources.tainted->cause;
    state.cause->peak = std::numeric_limits<double>::infinity();
  }
  origin->cause = state.cause;
  if (state.cause) state.cause->non_finite = origin;
}

/// Whether a result has only shrunk since an earlier step, and not out of its dtype's range.
bool has_shrunk(const Observation& seen, double expected) {
  const Distance& distance = seen.distance;
  const double least_normal =
      seen.kernel->precision->smallest_normal * std::sqrt(static_cast<double>(distance.count));
  return distance.reference < seen.usual->norm() && distance.error <= kJump * expected * seen.usual->norm() &&
         distance.flushed == 0 && distance.reference > least_normal;
}

/// However much a branch that fell the other way adds, it is ordinary; unless a grave error came in.
void propagate_branch(const Sources& sources, const PendingFindings& pending, double expected,
                      ErrorState& state) {
  const ErrorState* carrier = sources.carrier();
  const bool is_grave =
      carrier != nullptr && (!carrier->is_finite() || carrier->error > pending.tolerance(*carrier));
  if (is_grave && state.error > kHealed * expected) state.cause = carrier->cause;
  if (!is_grave) state.ordinary = std::max(sources.ordinary, std::min(state.error, 1.0));
  state.is_noise = sources.noise != nullptr && state.error > kAllNoise;
}

/// Its own error is judged on the program's values, so that what came in cannot hide it.
void propagate_quantizer(const Observation& seen, const Sources& sources, PendingFindings& pending,
                         ErrorState& state) {
  auto own = std::make_shared<Quantizer>(*seen.quantizer);
  const ErrorState* carrier = sources.carrier();
  state.ordinary = std::hypot(sources.ordinary, own->is_biased ? 0 : own->explained);
  state.is_noise = sources.noise != nullptr && state.error > kAllNoise;
  if (carrier != nullptr && (!carrier->is_finite() ||
                             carrier->error > (own->is_unsound ? kMajority * state.error : state.ordinary))) {
    blame_scale(*(state.cause = carrier->cause));
    if (state.cause->kind == Kind::kQuantization) own->cause = state.cause;
  } else if (own->is_unsound && !state.is_noise) {
    state.cause = own->cause = pending.add(diagnose_quantizer(seen, *own, own->error, own->explained));
  }
  if (state.origin == seen.kernel || own->cause) state.origin_quantizer = own;
  if (!sources.quantizer || !is_worse(*sources.quantizer, *own)) state.quantizer = std::move(own);
}

/// For a later kernel that magnifies its error.
std::shared_ptr<Cause> cause_in(const Quantizer& quantizer, const Observation& seen, PendingFindings& pending,
                                double error, double expected) {
  if (quantizer.cause) return quantizer.cause;
  Cause cause = diagnose_quantizer(seen, quantizer, error, expected);
  cause.is_gradient_noise = seen.kernel->label.stage == Stage::kBackward && !cause.is_unsound_quantizer;
  return pending.add(std::move(cause));
}

/// Returns whether the error is what a quantiser has lost, come to light.
bool follows_quantizer(const Observation& seen, const Sources& sources, PendingFindings& pending,
                       double expected, ErrorState& state) {
  const Quantizer* quantizer = sources.quantizer.get();
  if (quantizer == nullptr || sources.carrier() != nullptr || !is_doubtful(*quantizer)) return false;
  if (quantizer->cause && state.error > kHealed * expected) {
    state.cause = quantizer->cause;  // a straight-through estimator's difference was all noise
  } else if ((magnifies(*quantizer, expected, state.error) || is_jump(expected, state.error)) &&
             !is_own_error(seen)) {
    state.cause = cause_in(*quantizer, seen, pending, state.error, expected);
  }
  return state.cause != nullptr;
}

void blame_jump(const Observation& seen, const Sources& sources, PendingFindings& pending, double expected,
                ErrorState& state) {
  const ErrorState* source = sources.decision != nullptr ? sources.decision : sources.largest;
  const bool is_quantizers = source != nullptr && source->origin_quantizer &&
                             !seen.kernel->op->is(Family::kOpaque) && !is_own_error(seen);
  state.cause = is_quantizers ? cause_in(*source->origin_quantizer, seen, pending, state.error, expected)
                              : pending.add(diagnose_jump(seen, source, state.error, expected));
}

void propagate_finite(const Observation& seen, const Sources& sources, PendingFindings& pending,
                      ErrorState& state) {
  const ErrorState* carrier = sources.carrier();
  // A compiled result is held to what its rehearsal achieved.
  const bool has_rehearsal =
      seen.kernel->op->is(Family::kCompiledResult) && sources.largest != nullptr && carrier == nullptr;
  // A zero point changes the norm, and not the error.
  if (seen.shifts_levels && sources.largest != nullptr && !sources.noise && state.norm > 0 &&
      state.error < kAllNoise)
    state.ordinary = sources.largest->ordinary * sources.largest->norm / state.norm;
  const double ordinary = state.ordinary;
  const double expected =
      std::max({ordinary, one_rounding(*seen.kernel->precision), has_rehearsal ? sources.largest->error : 0});
  const bool is_accurate = state.error <= kOrdinaryGrowth * expected;
  if (seen.usual != nullptr) seen.usual->add(state.norm);
  if (carrier == nullptr && !is_accurate && seen.usual != nullptr && has_shrunk(seen, expected)) {
    state.error = state.absolute / seen.usual->norm();
  }
  const double error = state.error;
  if (follows_branch(*seen.kernel, sources.decision != nullptr))
    return propagate_branch(sources, pending, expected, state);
  const std::optional<double> chosen = pending.chosen_tolerance(*seen.kernel);
  const bool jumps =
      is_jump(expected, error) || (chosen && error > *chosen && error > kHealed * sources.ordinary);
  const bool was_carried_in =
      carrier != nullptr && (!carrier->is_finite() || error <= kJump * carrier->error);
  if (jumps && !was_carried_in &&
      exemption_for({seen, error, expected, sources.noise, carrier != nullptr}) != nullptr) {
    state.is_noise = true;
    return;
  }

  if (follows_quantizer(seen, sources, pending, expected, state)) return;

  if (carrier != nullptr &&
      (error > kHealed * expected || std::max(error, state.rest_error) > pending.tolerance(*carrier))) {
    const bool grows_again = jumps && !was_carried_in;
    const bool outgrows =
        error > carrier->cause->gain * carrier->error && carrier->cause->peak < pending.tolerance(*carrier);
    if (!grows_again || !((outgrows && carrier->cause->kind != Kind::kQuantization) || is_own_error(seen))) {
      state.cause = carrier->cause;
      return;
    }
  } else if (sources.non_finite != nullptr && sources.non_finite->non_finite.origin && state.is_finite()) {
    sources.non_finite->non_finite.origin->was_harmless = true;
  }

  if (jumps) {
    blame_jump(seen, sources, pending, expected, state);
  } else if (const Loop& loop = state.loop; loop.iterations >= kLeastIterations &&
                                            error > kLeastDrift * default_tolerance(*state.precision) &&
                                            error > kJump * loop.first_error) {
    state.cause = pending.add(diagnose_drift(seen, loop, error));
    state.ordinary = std::max(loop.first_error, one_rounding(*state.precision));
  } else {
    state.ordinary = std::max(ordinary, std::min(error, kOrdinaryGrowth * expected));
  }
}

/// A mask that is cast, as for an accuracy, stays a decision: among few ones, a few flips would look large.
bool is_rare_flip_made_floating(const Observation& seen, const Sources& sources) {
  return sources.decision != nullptr && !sources.decision->cause &&
         !seen.experiments.has_floating_operand() &&
         sources.decision->error < kRareFlips * default_tolerance(*sources.precision);
}

}  // namespace

ErrorState propagate(const Observation& seen, PendingFindings& pending) {
  const Distance& distance = seen.distance;
  const NonFinite& counts = distance.non_finite;
  const Sources sources(seen.inputs);
  // Only the error of the whole can be held against that of the inputs, where the same values need not stand
  // apart. That of the rest keeps a cause alive, and counts in what the cause reaches.
  ErrorState state{.error = finite_error(distance.of_whole()),
                   .absolute = distance.error,
                   .norm = distance.reference,
                   .rest_error = distance.rest.relative(),
                   .count = distance.count,
                   .ordinary = sources.ordinary,
                   .precision = coarser(sources.precision, seen.kernel->precision),
                   .wide = &seen.wide,
                   .has_nan = counts.nan + counts.shared_nan > 0,
                   .has_infinity = counts.infinite + counts.shared_infinite > 0};
  // An infinite relative error is kept for NaNs and infinities.
  state.error = std::min(state.error, static_cast<double>(std::numeric_limits<float>::max()));
  const bool is_inherited = sources.largest != nullptr && kMajority * state.error <= sources.largest->error;
  state.origin = is_inherited ? sources.largest->origin : seen.kernel;
  if (is_inherited) state.origin_quantizer = sources.largest->origin_quantizer;
  // Its own rounding cannot double an error that is as large as a rounding already.
  state.origin_cancels = is_inherited ? sources.largest->origin_cancels
                                      : seen.kernel->op->is(Family::kAdds) && sources.largest != nullptr &&
                                            kJump * sources.largest->error > seen.kernel->precision->roundoff;
  if (distance.flushed > 0 || seen.kernel->op->is(Family::kScales)) {
    const auto earlier = std::ranges::find_if(
        seen.inputs, [](const ErrorState* input) { return input->flushed_at != nullptr; });
    if (distance.flushed > 0) state.flushed_at = seen.kernel;
    if (earlier != seen.inputs.end()) state.flushed_at = (*earlier)->flushed_at;
  }
  state.loop = advance(seen, state.error);
  mark_used_in_backward(seen);

  if (is_rare_flip_made_floating(seen, sources)) {
    state.error = sources.decision->error;
    state.origin = sources.decision->origin;
    state.decision = sources.decision->decision;
    state.flipped = sources.decision->flipped;
    return state;
  }
  if (!seen.kernel->op->is(Family::kProducts)) state.quantizer = sources.quantizer;
  if (!state.is_finite()) propagate_non_finite(seen, sources, pending, state);
  if (seen.quantizer != nullptr && state.cause) blame_scale(*state.cause);
  if (!state.cause)
    (seen.quantizer != nullptr ? propagate_quantizer : propagate_finite)(seen, sources, pending, state);
  if (state.cause) {
    if (state.cause->amplified_at == seen.kernel) state.cause->is_of_range = seen.is_range;
    state.cause->peak = std::max(state.cause->peak, state.error);
    follow_residual(seen, sources.carrier(), state);
    // What rounding adds can no longer be measured, so it is reckoned.
    if (state.loop.iterations < kLeastIterations && !seen.kernel->precision->is_quantized())
      state.ordinary = std::hypot(state.ordinary, one_rounding(*seen.kernel->precision));
  }
  return state;
}

bool are_near_ties(std::int64_t flips) { return static_cast<double>(flips) < kLeastFlips; }

ErrorState propagate_decision(const KernelRef& kernel, std::span<const ErrorState* const> inputs,
                              double share) {
  const Sources sources(inputs);
  const ErrorState* carrier = sources.carrier();
  const ErrorState* source = sources.decision != nullptr ? sources.decision : sources.largest;
  return {.error = share,
          .ordinary = sources.ordinary,
          .precision = coarser(sources.precision, kernel->precision),
          .is_noise = sources.noise != nullptr && carrier == nullptr,
          .cause = carrier != nullptr ? carrier->cause : nullptr,
          .origin = source != nullptr ? source->origin : nullptr,
          .decision = sources.decision != nullptr ? sources.decision->decision : kernel,
          .flipped = sources.decision != nullptr ? sources.decision->flipped : share};
}

}  // namespace freebench::rules
