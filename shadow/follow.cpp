#include "shadow/follow.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compare/tolerance.h"
#include "shadow/diagnose.h"

namespace freebench::shadow {
namespace {

using compare::kJump;
using intercept::Family;

/// Ordinary error may grow by this factor in one kernel. What grows faster builds up until it counts as a
/// jump.
constexpr double kOrdinaryGrowth = 1.5;
/// A cause is forgotten once the error is back within this factor of ordinary.
constexpr double kHealed = 2;
/// Jumps that stay this far below the least tolerance are not worth a diagnosis.
constexpr double kLeastJump = compare::kLeastTolerance / 16;
constexpr int kLeastTurns = 8;
constexpr int kLongestTurn = 512;

/// The inputs that matter most.
struct Sources {
  explicit Sources(std::span<const Trace* const> inputs) {
    const auto worse = [](const Trace* held, const Trace* other) {
      return held == nullptr || other->error > held->error ? other : held;
    };
    for (const Trace* input : inputs) {
      ordinary = std::max(ordinary, input->ordinary);
      precision = compare::coarser(precision, input->precision);
      if (input->is_noise) {
        noise = worse(noise, input);
      } else if (input->cause && !input->is_finite() && std::isinf(input->cause->peak)) {
        if (non_finite == nullptr || (input->has_nan && !non_finite->has_nan)) non_finite = input;
      } else if (input->cause) {
        spoilt = worse(spoilt, input);
      }
      if (input->decision) decision = worse(decision, input);
      if (!input->is_noise) largest = worse(largest, input);
    }
    // A grave error is judged by the precision of the data that it spoils, not by that in which it arose.
    const auto is_sound = [](const Trace* input) { return !input->cause && input->count >= compare::kBlock; };
    if (spoilt == nullptr || spoilt->error <= compare::default_tolerance(*spoilt->precision) ||
        std::ranges::none_of(inputs, is_sound))
      return;
    ordinary = 0;
    precision = nullptr;
    for (const Trace* input : inputs) {
      if (input->cause) continue;
      ordinary = std::max(ordinary, input->ordinary);
      precision = compare::coarser(precision, input->precision);
    }
  }

  double ordinary = 0;
  const compare::Precision* precision = nullptr;
  const Trace* largest = nullptr;     // error
  const Trace* spoilt = nullptr;      // with a cause, and finite
  const Trace* non_finite = nullptr;  // with a cause for that
  const Trace* noise = nullptr;
  const Trace* decision = nullptr;
};

Loop advance(const Observation& seen, double error) {
  const Loop* oldest = nullptr;
  for (const Trace* input : seen.inputs) {
    const auto age = [](const Loop& each) { return std::tuple(each.turns, each.patience, each.since_mark); };
    if (input->loop.mark && (oldest == nullptr || age(input->loop) > age(*oldest))) oldest = &input->loop;
  }
  Loop loop = oldest != nullptr ? *oldest : Loop();
  const Kernel& here = *seen.kernel;
  if (loop.mark && loop.mark->op == here.op && loop.mark->label.place == here.label.place &&
      loop.mark->label.stage == here.label.stage) {
    ++loop.turns;
    loop.since_mark = 0;
  } else if (!loop.mark || ++loop.since_mark > loop.patience) {
    loop = {.mark = seen.kernel, .patience = std::min(2 * loop.patience, kLongestTurn), .first_error = error};
  }
  if (seen.absorbs) loop.absorbed_at = seen.kernel;
  return loop;
}

/// Whether a result with a large relative error is only nearly zero. `expected` is the error of a sound
/// kernel.
bool is_noise(const Observation& seen, const Sources& sources, double error, double expected) {
  const compare::Distance& distance = seen.distance;
  const compare::Precision& wide = seen.wide;
  if (sources.noise != nullptr &&
      (sources.noise->error > 0.5 ? error > 0.5 : error <= kJump * sources.noise->error)) {
    return true;
  }
  if (distance.reference == 0) return true;
  const intercept::Operator& op = *seen.kernel->op;
  if (!op.is(Family::kAdds) && !op.is(Family::kSums) && !op.is(Family::kProducts) &&
      !op.is(Family::kAccumulates))
    return false;
  if (compare::is_exactly_zero(distance, *seen.kernel->precision, wide)) return true;
  double operands = 0;
  for (const Trace* input : seen.inputs) operands = std::max(operands, input->norm);
  // The program got exactly zero, and the twin its own rounding noise.
  if (!op.is(Family::kProducts) && distance.flushed == 0 &&
      wide.roundoff < seen.kernel->precision->roundoff &&
      distance.error <= kJump * wide.roundoff * operands) {
    return true;
  }
  if (op.is(Family::kSums) && seen.inputs.empty() &&
      seen.operands.count() == 1) {  // the rounding of the terms is all that is left of them
    const auto [norm, count] = seen.operands.only_operand();
    const double terms = static_cast<double>(count) / static_cast<double>(distance.count);
    const double scale = norm / (op.name->ends_with("mean") ? terms : 1);
    return distance.reference <= kJump * seen.kernel->precision->roundoff * scale;
  }
  return op.is(Family::kSums) && error <= kJump * expected * compare::chance_shrinking(distance.count) &&
         !is_own_error(seen);
}

void follow_non_finite(const Observation& seen, const Sources& sources, Tape& tape, Trace& trace) {
  if (sources.non_finite != nullptr) {
    trace.cause = sources.non_finite->cause;
    return;
  }
  const bool is_grave = sources.spoilt != nullptr && sources.spoilt->error > tape.tolerance(*sources.spoilt);
  if (std::optional<Cause> cause = diagnose_non_finite(seen, is_grave ? sources.spoilt : nullptr)) {
    if (cause->was_handed && tape.has_reported_non_finite()) return;
    const bool is_excused = !cause->excuse.empty();
    cause->is_own = !is_excused && !cause->was_handed && cause->origin == seen.kernel;
    std::shared_ptr<Cause> added = tape.add(std::move(*cause));
    if (!is_excused) trace.cause = std::move(added);
  } else if (is_grave && seen.distance.non_finite.nan + seen.distance.non_finite.infinite > 0) {
    trace.cause = sources.spoilt->cause;
    trace.cause->peak = std::numeric_limits<double>::infinity();
  }
}

/// Whether a result has only shrunk since an earlier step, and not out of its dtype's range.
bool has_shrunk(const Observation& seen, double expected) {
  const compare::Distance& distance = seen.distance;
  const double least_normal =
      seen.kernel->precision->smallest_normal * std::sqrt(static_cast<double>(distance.count));
  return seen.earlier_norm > 2 * distance.reference &&
         distance.error <= kJump * expected * seen.earlier_norm && distance.flushed == 0 &&
         distance.reference > least_normal;
}

void follow_finite(const Observation& seen, const Sources& sources, Tape& tape, Trace& trace) {
  const double expected = std::max(sources.ordinary, compare::one_rounding(*seen.kernel->precision));
  const Trace* carrier = sources.non_finite != nullptr ? sources.non_finite : sources.spoilt;
  if (carrier == nullptr && trace.error > kOrdinaryGrowth * expected && has_shrunk(seen, expected)) {
    trace.error = trace.absolute / seen.earlier_norm;
  }
  const double error = trace.error;
  const std::optional<double> chosen = tape.chosen_tolerance(*seen.kernel);
  const bool is_jump = error > std::max(kJump * expected, kLeastJump) ||
                       (chosen && error > *chosen && error > kHealed * sources.ordinary);
  const bool was_carried_in =
      carrier != nullptr && (!carrier->is_finite() || error <= kJump * carrier->error);
  if (is_jump && !was_carried_in &&
      (is_noise(seen, sources, error, expected) ||
       (carrier == nullptr && error <= kJump * seen.operands.error_of_small_views()))) {
    trace.is_noise = true;
    return;
  }

  if (carrier != nullptr && (error > kHealed * expected || error > tape.tolerance(*carrier))) {
    const bool grows_again = is_jump && !was_carried_in;
    const bool outgrows =
        error > carrier->cause->gain * carrier->error && carrier->cause->peak < tape.tolerance(*carrier);
    if (!grows_again || !(outgrows || is_own_error(seen))) {
      trace.cause = carrier->cause;
      return;
    }
  } else if (sources.non_finite != nullptr && trace.is_finite()) {
    sources.non_finite->cause->may_be_deliberate = true;
  }

  if (is_jump) {
    const Trace* source = sources.decision != nullptr ? sources.decision : sources.largest;
    trace.cause = tape.add(diagnose_jump(seen, source, error, expected));
  } else if (const Loop& loop = trace.loop; loop.turns >= kLeastTurns &&
                                            error > 1.5 * compare::default_tolerance(*trace.precision) &&
                                            error > kJump * loop.first_error) {
    trace.cause = tape.add(diagnose_drift(seen, loop, error));
    trace.ordinary = std::max(loop.first_error, compare::one_rounding(*trace.precision));
  } else {
    trace.ordinary = std::max(sources.ordinary, std::min(error, kOrdinaryGrowth * expected));
  }
}

/// A mask that is cast, as for an accuracy, stays a decision: among few ones, a few flips would look large.
bool is_rare_flip_made_floating(const Observation& seen, const Sources& sources) {
  return sources.decision != nullptr && !sources.decision->cause && !seen.operands.has_floating() &&
         4 * sources.decision->error < compare::default_tolerance(*sources.precision);
}

}  // namespace

Trace follow(const Observation& seen, Tape& tape) {
  const compare::Distance& distance = seen.distance;
  const compare::NonFinite& counts = distance.non_finite;
  const Sources sources(seen.inputs);
  Trace trace{.error = compare::finite_error(distance),
              .absolute = distance.error,
              .norm = distance.reference,
              .count = distance.count,
              .ordinary = sources.ordinary,
              .precision = compare::coarser(sources.precision, seen.kernel->precision),
              .has_nan = counts.nan + counts.shared_nan > 0,
              .has_infinity = counts.infinite + counts.shared_infinite > 0};
  // An infinite relative error is kept for NaNs and infinities.
  trace.error = std::min(trace.error, static_cast<double>(std::numeric_limits<float>::max()));
  const bool is_inherited = sources.largest != nullptr && trace.error <= 2 * sources.largest->error;
  trace.origin = is_inherited ? sources.largest->origin : seen.kernel;
  // Its own rounding cannot double an error that is as large as a rounding already.
  trace.origin_cancels = is_inherited ? sources.largest->origin_cancels
                                      : seen.kernel->op->is(Family::kAdds) && sources.largest != nullptr &&
                                            kJump * sources.largest->error > seen.kernel->precision->roundoff;
  if (distance.flushed > 0 || seen.kernel->op->is(Family::kScales)) {
    const auto earlier =
        std::ranges::find_if(seen.inputs, [](const Trace* input) { return input->flushed_at != nullptr; });
    if (distance.flushed > 0) trace.flushed_at = seen.kernel;
    if (earlier != seen.inputs.end()) trace.flushed_at = (*earlier)->flushed_at;
  }
  trace.loop = advance(seen, trace.error);

  if (is_rare_flip_made_floating(seen, sources)) {
    trace.error = sources.decision->error;
    trace.origin = sources.decision->origin;
    trace.decision = sources.decision->decision;
    return trace;
  }
  if (!trace.is_finite()) follow_non_finite(seen, sources, tape, trace);
  if (!trace.cause) follow_finite(seen, sources, tape, trace);
  if (trace.cause) {
    trace.cause->peak = std::max(trace.cause->peak, trace.error);
    // What rounding adds can no longer be measured, so it is reckoned.
    if (trace.loop.turns < kLeastTurns)
      trace.ordinary = std::hypot(trace.ordinary, compare::one_rounding(*seen.kernel->precision));
  }
  return trace;
}

Trace follow_decision(const KernelRef& kernel, std::span<const Trace* const> inputs, double share) {
  const Sources sources(inputs);
  const Trace* carrier = sources.non_finite != nullptr ? sources.non_finite : sources.spoilt;
  const Trace* source = sources.decision != nullptr ? sources.decision : sources.largest;
  return {.error = share,
          .ordinary = sources.ordinary,
          .precision = compare::coarser(sources.precision, kernel->precision),
          .is_noise = sources.noise != nullptr && carrier == nullptr,
          .cause = carrier != nullptr ? carrier->cause : nullptr,
          .origin = source != nullptr ? source->origin : nullptr,
          .decision = sources.decision != nullptr ? sources.decision->decision : kernel};
}

}  // namespace freebench::shadow
