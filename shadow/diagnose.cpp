#include "shadow/diagnose.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compare/range.h"
#include "compare/tolerance.h"
#include "intercept/tensors.h"

namespace freebench::shadow {
namespace {

using intercept::Family;
using intercept::Operand;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// How far the real result is from a wider run in which `choose(real, twin)` stands for each floating
/// operand. Nothing where that cannot be tried, as when the inputs are overwritten or gone.
template <class Choose>
std::optional<compare::Distance> experiment(const Observation& seen, Choose choose) {
  if (seen.scene == nullptr || seen.kernel->op->writes) return std::nullopt;
  const Scene& scene = *seen.scene;
  std::vector<at::Tensor> tensors;
  for (const Operand& operand : scene.replay.operands()) {
    const at::Tensor& twin = scene.wide[tensors.size()];
    tensors.push_back(intercept::is_floating(operand.tensor) ? choose(operand.tensor, twin) : operand.tensor);
  }
  try {
    const at::Tensor result = scene.replay.run(tensors, {.widen_to = seen.wide.dtype}).at(seen.index);
    if (result.sizes() == seen.shape) return compare::distance(scene.real, result);
  } catch (const Skipped&) {  // NOLINT(bugprone-empty-catch): the experiment then says nothing
  }
  return std::nullopt;
}

std::optional<compare::Distance> on_real_inputs(const Observation& seen) {
  if (seen.inputs.empty()) return seen.distance;
  return experiment(
      seen, [](const at::Tensor& real, const at::Tensor& twin) { return real.to(twin.scalar_type()); });
}

/// Where an input underflowed, if that is what makes this result wrong.
KernelRef underflow_behind(const Observation& seen) {
  const auto flushed =
      std::ranges::find_if(seen.inputs, [](const Trace* input) { return input->flushed_at != nullptr; });
  if (flushed == seen.inputs.end()) return nullptr;
  const auto with_same_zeros = experiment(seen, [](const at::Tensor& real, const at::Tensor& twin) {
    const double tiny = compare::precision_of(real.scalar_type()).smallest_normal;
    return real.to(twin.scalar_type()).where(twin.abs().lt(tiny).logical_or(real.eq(0)), twin);
  });
  const std::int64_t mismatches = compare::mismatches(seen.distance.non_finite);
  if (!with_same_zeros) return mismatches > 0 ? (*flushed)->flushed_at : nullptr;
  const bool explains = mismatches > 0 ? 2 * compare::mismatches(with_same_zeros->non_finite) <= mismatches
                                       : 2 * with_same_zeros->error <= seen.distance.error;
  return explains ? (*flushed)->flushed_at : nullptr;
}

Cause cause_at(const Observation& seen, Kind kind, double error, std::string evidence) {
  return {.kind = kind,
          .origin = seen.kernel,
          .grew = seen.kernel,
          .error = error,
          .gain = error,
          .shape = seen.shape.vec(),
          .evidence = std::move(evidence),
          .is_unexplained = seen.scene == nullptr};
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
  for (const Trace* input : seen.inputs) largest = std::max(largest, input->norm);
  return seen.inputs.empty() ? belongs_to(seen, Family::kAdds) : 2 * seen.distance.reference < largest;
}

/// Whether the error both arose and grew within one call of an operator that is no sum, product or solver
/// itself.
bool is_within_formula(const Observation& seen, const Trace& source) {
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

Kind kind_of_own_error(const Observation& seen) {
  if (seen.varies) return Kind::kNondeterministic;
  if (is_solver(seen) || &seen.wide == &seen.own) return Kind::kIllConditioned;
  if (belongs_to(seen, Family::kAccumulates)) return Kind::kAbsorption;
  return cancels(seen) ? Kind::kCancellation : Kind::kInaccurateKernel;
}

Handed what_was_handed(const Observation& seen) {
  Handed handed = seen.operands.handed();
  for (const Trace* input : seen.inputs) {
    handed.nan = handed.nan || input->has_nan;
    handed.infinity = handed.infinity || input->has_infinity;
  }
  return handed;
}

bool is_mostly_underflow(const Observation& seen) {
  if (seen.scene == nullptr) return compare::is_mostly_underflow(seen.distance, {}, {});
  return compare::is_mostly_underflow(seen.distance, seen.scene->real, seen.scene->twin);
}

/// For NaNs and infinities that the twin has too.
std::optional<Cause> diagnose_shared(const Observation& seen) {
  const compare::NonFinite& counts = seen.distance.non_finite;
  const Handed handed = what_was_handed(seen);
  if (handed.as_constant) {
    if (seen.kernel->op != seen.kernel->outer) return std::nullopt;  // an operator's own mask
    Cause cause = cause_at(seen, Kind::kOverflow, kInfinity,
                           share_of(seen, counts.shared_nan + counts.shared_infinite) + " are not finite.");
    cause.excuse = "the program asked for them";
    return cause;
  }
  if (counts.shared_nan > 0) {
    if (std::ranges::any_of(seen.inputs, &Trace::has_nan)) return std::nullopt;
    Cause cause =
        cause_at(seen, Kind::kNan, kInfinity,
                 share_of(seen, counts.shared_nan) + (handed.nan ? " are NaN, as an input already held NaN."
                                                                 : " are NaN, in a wider run too."));
    cause.may_be_deliberate = handed.nan;
    cause.was_handed = handed.nan || (seen.kernel->op->writes && seen.inputs.size() < seen.operands.count());
    cause.needs_non_finite_input = handed.nan || handed.infinity || cause.was_handed;
    return cause;
  }
  if (handed.infinity) return std::nullopt;
  return cause_at(seen, handed.zero ? Kind::kNan : Kind::kOverflow, kInfinity,
                  share_of(seen, counts.shared_infinite) + " are infinite, in a wider run too.");
}

}  // namespace

bool is_own_error(const Observation& seen) {
  const std::optional<compare::Distance> own = on_real_inputs(seen);
  return own ? 2 * own->error > seen.distance.error : belongs_to(seen, Family::kAccumulates);
}

Cause diagnose_jump(const Observation& seen, const Trace* source, double error, double came_in) {
  const std::string here = name_of(*seen.kernel);
  const std::string growth = "the relative error from " + brief(came_in) + " to " + brief(error) + '.';
  Cause cause = cause_at(seen, Kind::kRounding, error, "");
  cause.gain = error / came_in;
  if (is_mostly_underflow(seen)) {
    cause.kind = Kind::kUnderflow;
    cause.is_own = is_own_error(seen);
    cause.evidence = "The values of " + here + " lie below the normal range; " +
                     std::to_string(seen.distance.flushed) + " of " + std::to_string(seen.distance.count) +
                     " became 0, and the relative error is " + brief(error) + '.';
  } else if (is_own_error(seen)) {
    cause.kind = kind_of_own_error(seen);
    cause.is_own = true;
    cause.evidence = "On the inputs that it had, " + here + " is off by " + brief(error) +
                     ", where rounding explains " + brief(came_in) + '.';
  } else if (KernelRef flushed_at = underflow_behind(seen)) {
    cause.kind = Kind::kUnderflow;
    cause.origin = std::move(flushed_at);
    cause.evidence = "Values underflow here, and " + here + " then raises " + growth;
  } else if (source != nullptr && source->decision) {
    cause.origin = source->origin ? source->origin : source->decision;
    cause.decision = source->decision;
    cause.evidence = "Rounding here flips " + brief(100 * source->error) + "% of the choices of " +
                     name_of(*source->decision) + ", which raises " + growth;
  } else if (source != nullptr && is_within_formula(seen, *source)) {
    cause.kind = Kind::kInaccurateKernel;
    cause.is_gradient_noise = seen.kernel->label.stage == Stage::kBackward;
    cause.evidence = "The operator's own formula rounds a value, and its " + here + " then raises " + growth;
  } else if (is_solver(seen) || cancels(seen)) {
    cause.kind = is_solver(seen) ? Kind::kIllConditioned : Kind::kCancellation;
    cause.is_gradient_noise = !is_solver(seen) && seen.kernel->label.stage == Stage::kBackward;
    cause.evidence = "Its inputs are rounded, and " + here + " raises " + growth;
  } else {
    if (source != nullptr && source->origin) cause.origin = source->origin;
    cause.is_gradient_noise = seen.kernel->label.stage == Stage::kBackward;
    if (source != nullptr && source->origin_cancels) cause.kind = Kind::kCancellation;
    cause.evidence = (cause.kind == Kind::kRounding ? "The result is rounded here, and "
                                                    : "Some values cancel here, and ") +
                     here + " then raises " + growth;
  }
  return cause;
}

Cause diagnose_drift(const Observation& seen, const Loop& loop, double error) {
  const std::string growth =
      "Over " + std::to_string(loop.turns) + " turns of a loop the relative error grows to " + brief(error);
  if (loop.absorbed_at) {
    Cause cause = cause_at(seen, Kind::kAbsorption, error, growth + ", as increments are rounded away.");
    cause.origin = cause.grew = loop.absorbed_at;
    return cause;
  }
  // Roundings that only add up stay below one per turn; beyond that, the recurrence multiplies them.
  const bool multiplies = error > compare::kJump * loop.turns * seen.kernel->precision->roundoff;
  return cause_at(seen, multiplies ? Kind::kIllConditioned : Kind::kRounding, error, growth + '.');
}

std::optional<Cause> diagnose_non_finite(const Observation& seen, const Trace* spoilt) {
  const compare::NonFinite& counts = seen.distance.non_finite;
  if (counts.nan + counts.infinite == 0) {
    std::optional<Cause> cause = diagnose_shared(seen);
    if (cause) cause->is_shared = true;
    return cause;
  }

  const std::string what = counts.nan > 0 ? share_of(seen, counts.nan) + " are NaN"
                                          : share_of(seen, counts.infinite) + " are infinite";
  const compare::Precision& precision = seen.own;
  const double largest = seen.distance.largest;
  const bool overflows = largest > precision.largest;
  const bool lost_range = spoilt != nullptr && spoilt->cause->kind == Kind::kUnderflow;
  if (lost_range || (spoilt != nullptr && !overflows)) return std::nullopt;
  if (KernelRef flushed_at = overflows ? nullptr : underflow_behind(seen)) {
    Cause cause =
        cause_at(seen, Kind::kUnderflow, kInfinity, "Values underflow to 0 here, and then " + what + '.');
    cause.origin = std::move(flushed_at);
    return cause;
  }
  if (overflows) {
    return cause_at(seen, Kind::kOverflow, kInfinity,
                    what + ": the largest is " + brief(largest) + ", and " + std::string(precision.name) +
                        " ends at " + brief(precision.largest) + '.');
  }
  const std::optional<compare::Distance> own = on_real_inputs(seen);
  if (own && compare::mismatches(own->non_finite) > 0) {
    return cause_at(
        seen, counts.infinite > 0 ? Kind::kOverflow : Kind::kNan, kInfinity,
        what + ", from a value inside it that leaves the range of " + std::string(precision.name) + '.');
  }
  return cause_at(seen, Kind::kNan, kInfinity,
                  what + ": rounding put an input on a pole or outside the domain.");
}

}  // namespace freebench::shadow
