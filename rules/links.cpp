// Estimates where one result's error comes from. See Note [The trail].
#include <algorithm>
#include <atomic>
#include <cmath>

#include "rules/quantization.h"
#include "rules/tolerance.h"
#include "rules/trail.h"

namespace freebench::rules {
namespace {

/// In links. A program that ends no step would keep them all.
constexpr std::uint64_t kLongestTrail = 1 << 17;
/// No estimate is so sure as to rule a site out.
constexpr double kLeastWeight = 1e-6;

double square(double value) { return value * value; }

/// Whether its inputs' errors arrive with their absolute sizes, and not with their relative ones.
bool is_additive(const Operator& op) { return op.is(Family::kAdds) || op.is(Family::kMerges); }

bool may_cancel(const Operator& op) {
  return op.is(Family::kAdds) || op.is(Family::kSums) || op.is(Family::kProducts) ||
         op.is(Family::kAccumulates);
}

/// The norm of the error that an input would pass on, if the kernel neither magnified nor damped it.
double passed_on(const ErrorState& input, const Observation& seen) {
  if (input.is_wrongly_infinite()) return seen.distance.error;
  const double copies =
      static_cast<double>(seen.distance.count) / static_cast<double>(std::max<std::int64_t>(input.count, 1));
  const bool is_broadcast = seen.kernel->op->is(Family::kAdds);
  const double expected = is_additive(*seen.kernel->op) && !input.decision
                              ? input.absolute * (is_broadcast ? std::sqrt(copies) : 1)
                              : input.trail->error * seen.distance.reference;
  return std::min(expected, seen.distance.error);
}

double estimated_own_share(const Observation& seen, double inherited_squares) {
  const Distance& distance = seen.distance;
  const Precision& precision = *seen.kernel->precision;
  const double rounding = square(one_rounding(precision)) *
                          (square(distance.reference) +
                           (static_cast<double>(distance.subnormal) * square(precision.smallest_normal)));
  const double squares = square(distance.error);
  const double unexplained = std::max(squares - inherited_squares, 0.0);
  if (seen.kernel->op->is(Family::kAccumulates) || seen.kernel->op->is(Family::kCompiledResult))
    return unexplained / squares;
  // In a sum of many values their errors average out, so what came in says nothing of what is left.
  const bool averages = seen.kernel->op->is(Family::kProducts) || seen.kernel->op->is(Family::kSums);
  return (averages ? rounding : std::min(unexplained, rounding)) / squares;
}

void note_cancellation(const Observation& seen, const ErrorState& state, Link& link) {
  const Operator& op = *seen.kernel->op;
  const double roundoff = state.precision->roundoff;
  // What picks the zeros among other values is held to the error that it has picked up with them.
  const auto had_error = [&](const ErrorState* input) { return input->absolute >= state.absolute; };
  if (!may_cancel(op) && std::ranges::none_of(seen.inputs, had_error)) return;
  // Terms without twins show their size by the error that they leave.
  double terms = state.absolute / roundoff;
  if (may_cancel(op) && !op.is(Family::kProducts) && !op.is(Family::kMeans)) {
    for (const ErrorState* input : seen.inputs) terms = std::max(terms, input->norm);
  }
  link.cancels = may_cancel(op) && kMagnified * state.norm < terms;
  if (seen.distance.flushed > 0 || !state.is_finite()) return;
  if (seen.wide.roundoff < roundoff && state.norm <= terms * std::sqrt(roundoff * seen.wide.roundoff))
    link.of_zero = 1;
  const bool is_mere_rounding = op.is(Family::kSums) && state.count == 1 && state.norm <= state.absolute;
  if (is_mere_rounding || state.norm <= terms * roundoff * kNextToNothing) link.of_unresolved = 1;
}

/// Once the sources have their weights, in any unit.
void finish(Link& link) {
  static std::atomic<std::uint64_t> count = 0;
  link.since = link.order = ++count;
  const auto is_old = [&](const Source& each) { return link.order - each.link->since > kLongestTrail; };
  link.sources.erase(std::ranges::remove_if(link.sources, is_old).begin(), link.sources.end());
  double total = 0;
  for (const Source& each : link.sources) total += each.weight;
  link.own =
      link.sources.empty() || std::isnan(link.own) ? 1 : std::clamp(link.own, kLeastWeight, 1 - kLeastWeight);
  for (Source& each : link.sources) {
    each.weight = std::max(total > 0 && std::isfinite(total) ? each.weight / total
                                                             : 1 / static_cast<double>(link.sources.size()),
                           kLeastWeight);
    const Link& source = *each.link;
    const double share = (1 - link.own) * each.weight;
    link.since = std::min(link.since, source.since);
    link.came_in += each.weight * source.error;
    link.of_zero += share * source.of_zero;
    link.of_flips += share * source.of_flips;
    link.of_kinks += share * source.of_kinks;
    link.of_unresolved += share * source.of_unresolved;
    if (source.worst_quantizer &&
        (!link.worst_quantizer || is_worse(*source.worst_quantizer, *link.worst_quantizer)))
      link.worst_quantizer = source.worst_quantizer;
  }
}

}  // namespace

/// A trail may be longer than the stack is deep.
Link::~Link() {
  thread_local std::vector<std::shared_ptr<const Link>>* waiting = nullptr;
  std::vector<std::shared_ptr<const Link>> own_list;
  const bool is_outermost = waiting == nullptr;
  if (is_outermost) waiting = &own_list;
  for (Source& each : sources) {
    if (each.link.use_count() == 1) waiting->push_back(std::move(each.link));
    each.link.reset();
  }
  if (!is_outermost) return;
  while (!own_list.empty()) {
    const std::shared_ptr<const Link> last = std::move(own_list.back());
    own_list.pop_back();
  }
  waiting = nullptr;
}

std::shared_ptr<Link> link_of(const Observation& seen, const ErrorState& state) {
  auto link = std::make_shared<Link>();
  link->kernel = seen.kernel;
  link->result = seen.result;
  link->shape.assign(seen.shape.begin(), seen.shape.end());
  link->distance = seen.distance;
  link->error = state.error;
  link->is_of_range = seen.is_range;
  link->is_moved_by_noise = seen.is_moved_by_noise;
  const bool is_wrongly_infinite = mismatches(seen.distance.non_finite) > 0;
  double inherited = 0;
  double of_terms = 0;
  for (const ErrorState* input : seen.inputs) {
    if (!input->trail) continue;
    const double weight = is_wrongly_infinite && input->is_wrongly_infinite()
                              ? 1 + square(state.absolute)
                              : square(passed_on(*input, seen));
    link->sources.push_back({input->trail, weight});
    inherited += weight;
    of_terms += square(input->absolute);
  }
  if (seen.kernel->op->is(Family::kAdds) && state.is_finite() && state.absolute > 0 &&
      of_terms > square(kAboveFloor * state.absolute))
    link->common = of_terms / square(state.absolute);
  const bool is_measured = seen.own_error != nullptr && !seen.kernel->op->is(Family::kCompiledResult);
  link->own =
      is_measured ? square(seen.own_error->error / state.absolute) : estimated_own_share(seen, inherited);
  if (seen.own_error != nullptr) link->own_error = *seen.own_error;
  if (seen.quantizer != nullptr) {
    link->worst_quantizer = link->quantizer = std::make_shared<const Quantizer>(*seen.quantizer);
    link->own = 1 - (inherited / square(state.absolute));
  }
  if (is_wrongly_infinite) link->own = state.cause && state.cause->origin == seen.kernel ? 1 : 0;
  if (link->own == 1 && is_wrongly_infinite) link->cause = state.cause;
  if (seen.is_moved_by_noise) link->own = 1;
  finish(*link);
  if (seen.kernel->op->is(Family::kBranches) && link->error > link->came_in)
    link->of_kinks = 1 - ((1 - link->of_kinks) * square(link->came_in / link->error));
  // Once a larger value has been added, its error is that value's.
  if (state.absolute < state.norm * (1 - kNextToNothing)) link->of_zero = link->of_unresolved = 0;
  note_cancellation(seen, state, *link);
  return link;
}

std::shared_ptr<Link> link_of_choices(const KernelRef& kernel, std::span<const ErrorState* const> inputs,
                                      double share) {
  auto link = std::make_shared<Link>();
  link->kernel = kernel;
  link->error = error_of_flips(share);
  link->own = 0;
  link->of_flips = 1;
  link->is_choice =
      std::ranges::none_of(inputs, [](const ErrorState* input) { return input->decision != nullptr; });
  for (const ErrorState* input : inputs) {
    if (input->trail)
      link->sources.push_back({input->trail, input->is_wrongly_infinite() ? 1 : square(input->trail->error)});
  }
  finish(*link);
  return link;
}

}  // namespace freebench::rules
