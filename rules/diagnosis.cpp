#include "rules/diagnosis.h"

#include <algorithm>
#include <limits>

#include "common/text.h"
#include "rules/exemptions.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::optional<Distance> on_real_inputs(const Observation& seen) {
  return seen.inputs.empty() ? seen.distance : seen.experiments.on_real_inputs();
}

/// Where an input underflowed, if that is what makes this result wrong.
KernelRef underflow_behind(const Observation& seen) {
  const auto flushed =
      std::ranges::find_if(seen.inputs, [](const ErrorState* input) { return input->flushed_at != nullptr; });
  if (flushed == seen.inputs.end()) return nullptr;
  const std::optional<Distance> with_same_zeros = seen.experiments.with_same_underflow();
  const auto wrong = static_cast<double>(mismatches(seen.distance.non_finite));
  if (!with_same_zeros) return wrong > 0 ? (*flushed)->flushed_at : nullptr;
  const double left = wrong > 0 ? static_cast<double>(mismatches(with_same_zeros->non_finite)) / wrong
                                : with_same_zeros->error / seen.distance.error;
  const bool explains = left <= kMajority;
  return explains ? (*flushed)->flushed_at : nullptr;
}

Cause cause_at(const Observation& seen, const Symptoms& symptoms, double error, std::string evidence,
               const KernelRef& origin = nullptr) {
  return {.kind = classify(symptoms),
          .origin = origin ? origin : seen.kernel,
          .amplified_at = seen.kernel,
          .error = error,
          .gain = error,
          .shape = {seen.shape.begin(), seen.shape.end()},
          .evidence = std::move(evidence),
          .is_unexplained = !seen.experiments.has_tensors()};
}

/// The kernel's name, which within a composite or in backward differs from the call's.
std::string name_of(const Kernel& kernel) { return kernel.op->name->substr(kernel.op->name->find('.') + 1); }

std::string share_of(const Observation& seen, std::int64_t count) {
  return std::to_string(count) + " of " + std::to_string(seen.distance.count) + " values of " +
         name_of(*seen.kernel);
}

bool belongs_to(const Observation& seen, Family family) { return seen.kernel->op->is(family); }

bool is_solver(const Observation& seen) {
  return belongs_to(seen, Family::kSolvers) || seen.kernel->outer->is(Family::kSolvers);
}

/// Whether terms of opposite signs cancel in this kernel.
bool cancels(const Observation& seen) {
  if (belongs_to(seen, Family::kProducts)) return true;
  if (!belongs_to(seen, Family::kAdds) && !belongs_to(seen, Family::kSums)) return false;
  double largest = 0;
  for (const ErrorState* input : seen.inputs) largest = std::max(largest, input->norm);
  return seen.inputs.empty() ? belongs_to(seen, Family::kAdds)
                             : seen.distance.reference < kCancelled * largest;
}

/// Whether the error both arose and grew within one call of an operator that is no sum, product or solver
/// itself.
bool is_within_formula(const Observation& seen, const ErrorState& source) {
  const Kernel& here = *seen.kernel;
  if (!source.origin || here.op == here.outer || source.origin->precision != here.precision ||
      is_solver(seen))
    return false;
  const Label& there = source.origin->label;
  const bool is_arithmetic = here.outer->is(Family::kAdds) || here.outer->is(Family::kSums) ||
                             here.outer->is(Family::kProducts) || here.op->is(Family::kSums) ||
                             here.op->is(Family::kProducts);
  return !is_arithmetic && there.op == here.label.op && there.ordinal == here.label.ordinal &&
         there.stage == here.label.stage;
}

Symptoms of_own_error(const Observation& seen) {
  const Precision* precision = &seen.own;
  for (const ErrorState* input : seen.inputs) precision = coarser(precision, input->precision);
  return {.varies = seen.varies,
          .moved_by_noise = seen.wide.roundoff >= precision->roundoff,
          .loses_increments = belongs_to(seen, Family::kAccumulates),
          .amplifies = is_solver(seen),
          // Float32 has digits to spare for 16-bit data, however its terms cancel.
          .cancels = cancels(seen) &&
                     !(belongs_to(seen, Family::kSumsInFloat32) && precision->roundoff > kFloat32.roundoff),
          .is_own = true};
}

}  // namespace

InputValues input_values_of(const Observation& seen) {
  InputValues given = seen.experiments.input_values();
  for (const ErrorState* input : seen.inputs) {
    given.nan = given.nan || input->has_nan;
    given.infinity = given.infinity || input->has_infinity;
  }
  return given;
}

std::optional<Cause> diagnose_shared(const Observation& seen, const InputValues& given) {
  const NonFinite& counts = seen.distance.non_finite;
  if (belongs_to(seen, Family::kCompiledResult)) return std::nullopt;
  if (given.as_constant) {
    if (seen.kernel->op != seen.kernel->outer) return std::nullopt;  // an operator's own mask
    Cause cause = cause_at(seen, {.exceeds_range = true}, kInfinity,
                           share_of(seen, counts.shared_nan + counts.shared_infinite) + " are not finite.");
    cause.excuse = kAskedFor;
    return cause;
  }
  if (counts.shared_nan > 0) {
    if (std::ranges::any_of(seen.inputs, &ErrorState::has_nan)) return std::nullopt;
    return cause_at(seen, {.is_non_finite = true}, kInfinity,
                    share_of(seen, counts.shared_nan) + (given.nan ? " are NaN, as an input already held NaN."
                                                                   : " are NaN, in a wider run too."));
  }
  if (given.infinity) return std::nullopt;
  return cause_at(seen, {.exceeds_range = !given.zero, .is_non_finite = true}, kInfinity,
                  share_of(seen, counts.shared_infinite) + " are infinite, in a wider run too.");
}

bool is_own_error(const Observation& seen) {
  const std::optional<Distance> own = on_real_inputs(seen);
  return own ? own->error > kMajority * seen.distance.error : belongs_to(seen, Family::kAccumulates);
}

static Cause diagnose_compiler(const Observation& seen, double error, double expected) {
  const NonFinite& counts = seen.distance.non_finite;
  const std::string what =
      std::isinf(error)
          ? std::to_string(counts.nan + counts.infinite) + " of " + std::to_string(seen.distance.count) +
                " compiled values are not finite, where those of the same graph run eagerly are."
          : "The compiled result is off by " + brief(error) +
                ", and that of the same graph run eagerly by at most " + brief(expected) + '.';
  Cause cause = cause_at(seen, {.is_compiled = true}, error, what);
  cause.gain = error / expected;
  return cause;
}

Cause diagnose_jump(const Observation& seen, const ErrorState* source, double error, double came_in) {
  if (belongs_to(seen, Family::kCompiledResult)) return diagnose_compiler(seen, error, came_in);
  const std::string here = name_of(*seen.kernel);
  const std::string growth = "the relative error from " + brief(came_in) + " to " + brief(error) + '.';
  const bool is_backward = seen.kernel->label.stage == Stage::kBackward;
  Cause cause;
  if (seen.has_dtypes_constant) {
    cause = cause_at(seen, {.exceeds_range = seen.distance.largest > seen.own.largest / 2}, error,
                     "A constant of " + here + " comes from the limits of " + std::string(seen.own.name) +
                         ", and changes values: with those of a wider dtype the result differs by " +
                         brief(error) + '.');
  } else if (seen.experiments.is_mostly_underflow(seen.distance)) {
    cause =
        cause_at(seen, {.underflows = true}, error,
                 "The values of " + here + " lie below the normal range; " +
                     std::to_string(seen.distance.flushed) + " of " + std::to_string(seen.distance.count) +
                     " became 0, and the relative error is " + brief(error) + '.');
    cause.is_own = is_own_error(seen);
  } else if (is_own_error(seen)) {
    cause = cause_at(seen, of_own_error(seen), error,
                     "On the inputs that it had, " + here + " is off by " + brief(error) +
                         ", where rounding explains " + brief(came_in) + '.');
    cause.is_own = true;
  } else if (const KernelRef flushed_at = underflow_behind(seen)) {
    cause = cause_at(seen, {.underflows = true}, error,
                     "Values underflow here, and " + here + " then raises " + growth, flushed_at);
  } else if (source != nullptr && source->decision) {
    cause = cause_at(seen, {}, error,
                     "Rounding here flips " + brief(100 * source->error) + "% of the choices of " +
                         name_of(*source->decision) + ", which raises " + growth,
                     source->origin ? source->origin : source->decision);
    cause.decision = source->decision;
  } else if (source != nullptr && is_within_formula(seen, *source)) {
    cause = cause_at(seen, {.is_own = true}, error,
                     "The operator's own formula rounds a value, and its " + here + " then raises " + growth);
    cause.is_gradient_noise = is_backward;
  } else if (is_solver(seen) || cancels(seen)) {
    const bool was_cast =
        !is_backward && source != nullptr && source->origin && source->origin->outer->is(Family::kCasts);
    cause = cause_at(seen, {.amplifies = is_solver(seen), .cancels = true}, error,
                     (was_cast ? "This cast rounds the values, and " : "Its inputs are rounded, and ") +
                         here + " raises " + growth,
                     was_cast ? source->origin : nullptr);
    cause.is_gradient_noise = !is_solver(seen) && is_backward;
  } else {
    const bool cancelled = source != nullptr && source->origin_cancels;
    cause = cause_at(seen, {.cancels = cancelled}, error,
                     (cancelled ? "Some values cancel here, and " : "The result is rounded here, and ") +
                         here + " then raises " + growth,
                     source != nullptr ? source->origin : nullptr);
    cause.is_gradient_noise = is_backward;
  }
  cause.gain = error / came_in;
  return cause;
}

std::optional<Cause> diagnose_routing(const ErrorState& choices) {
  // A flip takes one term from a sum and gives it to another, so a share s of flips moves the sums by sqrt(2
  // s).
  const double limit = std::pow(far_off(*choices.precision), 2) / 2;
  if (choices.flipped <= limit || choices.cause || choices.is_noise || choices.precision->is_quantized() ||
      !choices.decision->label.place->is_in_module)
    return std::nullopt;
  return Cause{
      .origin = choices.decision,
      .amplified_at = choices.decision,
      .error = choices.flipped,
      .evidence = "The rounding of its inputs flips " + percent(choices.flipped) + " of the choices of " +
                  name_of(*choices.decision) +
                  ". They decide shapes, so the wide run cannot follow them, and its errors leave them out.",
      .reached = {"routing"},
      .effect = choices.flipped,
      .limit = limit};
}

Cause diagnose_drift(const Observation& seen, const Loop& loop, double error) {
  const std::string growth = "Over " + std::to_string(loop.iterations) +
                             " turns of a loop the relative error grows to " + brief(error);
  if (loop.absorbed_at) {
    Cause cause =
        cause_at(seen, {.loses_increments = true}, error, growth + ", as increments are rounded away.");
    cause.origin = cause.amplified_at = loop.absorbed_at;
    return cause;
  }
  // Roundings that only add up stay below one per iteration; beyond that, the recurrence multiplies them.
  const bool multiplies = error > kJump * loop.iterations * seen.kernel->precision->roundoff;
  return cause_at(seen, {.amplifies = multiplies}, error, growth + '.');
}

std::optional<Cause> diagnose_non_finite(const Observation& seen, const ErrorState* tainted) {
  const NonFinite& counts = seen.distance.non_finite;
  if (belongs_to(seen, Family::kCompiledResult))
    return tainted != nullptr ? std::nullopt : std::optional(diagnose_compiler(seen, kInfinity, 1));
  const std::string what = counts.nan > 0 ? share_of(seen, counts.nan) + " are NaN"
                                          : share_of(seen, counts.infinite) + " are infinite";
  const Precision& precision = seen.own;
  const double largest = seen.distance.largest;
  const bool overflows = largest > precision.largest;
  const bool lost_range = tainted != nullptr && tainted->cause->kind == Kind::kUnderflow;
  if (lost_range || (tainted != nullptr && !overflows)) return std::nullopt;
  if (const KernelRef flushed_at = overflows ? nullptr : underflow_behind(seen)) {
    return cause_at(seen, {.underflows = true}, kInfinity,
                    "Values underflow to 0 here, and then " + what + '.', flushed_at);
  }
  if (overflows) {
    return cause_at(seen, {.exceeds_range = true}, kInfinity,
                    what + ": the largest is " + brief(largest) + ", and " + std::string(precision.name) +
                        " ends at " + brief(precision.largest) + '.');
  }
  const std::optional<Distance> own = on_real_inputs(seen);
  if (own && mismatches(own->non_finite) > 0) {
    return cause_at(
        seen, {.exceeds_range = counts.infinite > 0, .is_non_finite = true}, kInfinity,
        what + ", from a value inside it that leaves the range of " + std::string(precision.name) + '.');
  }
  return cause_at(seen, {.is_non_finite = true}, kInfinity,
                  what + ": rounding put an input on a pole or outside the domain.");
}

}  // namespace freebench::rules
