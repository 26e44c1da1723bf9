#include "handlers/twin_check/updates.h"

#include <c10/util/accumulate.h>

#include <cmath>
#include <utility>

#include "common/text.h"
#include "compare/checksums.h"
#include "compare/precision.h"
#include "rules/kinds.h"
#include "rules/thresholds.h"

namespace freebench::handlers {
namespace {

/// A total is forgotten after this many steps without its tensor.
constexpr std::int64_t kMemory = 64;

/// A twin that was made for a few rows holds nothing elsewhere until it is asked to.
rules::Sample exact_sample(perturb::Twin& twin) {
  const c10::Storage storage(twin.real.lock());
  if (storage && twin.checksum.has_gaps() &&
      storage.nbytes() == twin.values.numel() * c10::elementSize(twin.real_dtype))
    twin.catch_up(sampled_part(compare::flat_view(storage, twin.real_dtype)));
  return *sample_of(twin.values.read());
}

compare::Lazy<rules::Sample> real_sample(const perturb::Twin& twin, compare::Readout* readout) {
  const c10::Storage storage(twin.real.lock());
  const bool fits = storage && storage.nbytes() == twin.values.numel() * c10::elementSize(twin.real_dtype);
  return fits ? sample_of(compare::flat_view(storage, twin.real_dtype), readout) : rules::Sample();
}

rules::Sample error_sample(const Sampled& sampled) {
  rules::Sample error = *sampled.real;
  for (std::size_t i = 0; i < error.size(); ++i) error[i] -= (*sampled.exact)[i];
  return error;
}

/// The innermost module that holds both.
std::string common_module(std::string a, const std::string& b) {
  while (!a.empty() && !(b + '.').starts_with(a + '.'))
    a.resize(a.rfind('.') == std::string::npos ? 0 : a.rfind('.'));
  return a;
}

/// Kahan summation keeps what a weight lost in a second tensor, whose error is then the mirror of the
/// weight's.
class Compensations {
 public:
  explicit Compensations(std::span<const Sampled> state) : state_(state) {}

  bool exist_for(const Sampled& sampled) {
    if (errors_.empty()) {
      for (const Sampled& each : state_) {
        const rules::ErrorState& state = *each.twin->state;
        if (std::isfinite(state.absolute) && rules::may_hold_errors(state))
          errors_.emplace(std::pair(each.twin->values.numel(), each.twin->state->absolute), Entry{&each, {}});
      }
    }
    const rules::Sample own = error_sample(sampled);
    const rules::ErrorState& weight = *sampled.twin->state;
    const auto bound = [&](double factor) {
      return errors_.lower_bound({sampled.twin->values.numel(), factor * weight.absolute});
    };
    for (auto entry = bound(rules::kCompensated), last = bound(2 - rules::kCompensated); entry != last;
         ++entry) {
      auto& [other, error] = entry->second;
      const rules::ErrorState& state = *other->twin->state;
      if (other == &sampled || !rules::may_compensate(state, weight)) continue;
      if (error.empty()) error = error_sample(*other);
      if (rules::compensates(error, own)) return true;
    }
    return false;
  }

 private:
  using Entry = std::pair<const Sampled*, rules::Sample>;
  std::span<const Sampled> state_;
  std::multimap<std::pair<std::int64_t, double>, Entry>
      errors_;  // by the sizes of the tensor and of its error
};

}  // namespace

std::vector<Sampled> sample_state(perturb::Twins& twins, compare::Readout* readout) {
  std::vector<Sampled> state;
  twins.for_each([&](const perturb::TwinRef& held) {
    perturb::Twin& twin = *held;
    if (compare::find_precision(twin.real_dtype) == nullptr || twin.is_internal || !twin.values.is_readable())
      return;
    if (readout != nullptr) {
      state.push_back({.twin = &twin,
                       .real = real_sample(twin, readout),
                       .exact = sample_of(twin.values.read(), readout)});
      if (twin.values.was_residue()) readout->make_copies();  // or all would be restored at once
    } else {
      state.push_back({.twin = &twin,
                       .real = compare::Lazy<rules::Sample>([&twin] { return *real_sample(twin, nullptr); }),
                       .exact = compare::Lazy<rules::Sample>([&twin] { return exact_sample(twin); })});
    }
  });
  return state;
}

std::shared_ptr<const Update> begin_update(const at::Tensor& tensor, at::IntArrayRef shape,
                                           const Place* owner, compare::Readout* readout) {
  const at::Tensor flat = intercept::plain_view(
      tensor, {static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, {1}, 0);
  return std::make_shared<Update>(Update{.source = tensor.storage().getWeakStorageImpl(),
                                         .elements = static_cast<std::size_t>(flat.numel()),
                                         .before = sample_of(flat, readout),
                                         .shape = shape.vec(),
                                         .owner = owner});
}

void report_non_finite_state(std::span<const perturb::Samples::Written> written, perturb::Shadow& shadow,
                             rules::PendingFindings& pending) {
  const rules::Link* first = nullptr;
  at::IntArrayRef shape;
  for (const auto& [stand_in, was_finite, is_finite] : written) {
    const perturb::Twin* twin = shadow.twins.peek(stand_in);
    if (*is_finite || !*was_finite || twin == nullptr || !twin->state || !twin->state->trail) continue;
    if (!twin->state->is_finite()) return;  // the sample shows it, and so its cause
    if (first != nullptr && first->order < twin->state->trail->order) continue;
    first = twin->state->trail.get();
    shape = shadow.samples.shape_of(stand_in);
  }
  if (first == nullptr || pending.has_reported_non_finite() || pending.leaves_given) return;
  const rules::Kernel& kernel = *first->kernel;
  pending.add_verdict(
      kernel.label, *kernel.op, *kernel.precision,
      {.kind = Kind::kOverflow,
       .error = HUGE_VAL,
       .shape = shape.vec(),
       .evidence = "The update has left NaNs or infinities in a tensor that was finite, outside the sample "
                   "of its values "
                   "that is checked. This call wrote it last; `catch_nan` names the one that made them.",
       .reached = {"weight"}});
}

std::optional<Updates::Total> Updates::add_to_total(const Sampled& sampled) {
  const perturb::Twin& twin = *sampled.twin;
  const rules::ErrorState& state = *twin.state;
  if (!state.update || !state.moved_at || state.cause || state.error > rules::kAllNoise) return std::nullopt;
  const Update& update = *state.update;
  // It is the tensor itself, or one that has taken its place.
  const bool in_place = update.source._unsafe_get_target() == twin.real._unsafe_get_target();
  if (!in_place && !update.source.expired()) return std::nullopt;
  if (std::cmp_not_equal(update.elements, twin.values.numel())) return std::nullopt;

  const rules::Sample& before = *update.before;
  const rules::Shortfall now(before, *sampled.real, before, *sampled.exact);
  if (now.wanted == 0) return std::nullopt;
  Total& total = totals_[{update.owner, in_place ? nullptr : state.moved_at->label.place, update.elements,
                          in_place ? twin.real._unsafe_get_target() : nullptr}];
  total.last = now;
  total.shortfall.lost += now.lost;
  total.shortfall.wanted += now.wanted;
  total.drift += now.lost / std::sqrt(now.wanted * std::max(rules::dot(before, before), now.wanted));
  total.steps += std::exchange(total.last_step, step_) == step_ ? 0 : 1;
  return total;
}

void Updates::report(const std::vector<Loss>& losses, rules::PendingFindings& pending) {
  const Loss& worst =
      *std::ranges::max_element(losses, {}, [](const Loss& each) { return each.total.shortfall.share(); });
  const rules::ErrorState& state = *worst.twin->state;
  std::optional<std::string> module;
  for (const Loss& loss : losses) {
    if (const Place* owner = loss.twin->state->update->owner)
      module = common_module(module.value_or(owner->module), owner->module);
  }
  rules::Kernel blamed = *state.moved_at;
  const Place* line = blamed.label.place;
  blamed.label.place =
      sites_.try_emplace(line, module ? locator_.within(*line, *module) : line).first->second;

  const double share = worst.total.shortfall.share();
  const Place* owner = state.update->owner;
  const std::string tensor =
      owner != nullptr && !owner->module.empty() ? "a weight of " + owner->module : "a tensor";
  const std::string others =
      losses.size() > 1 ? ", and so was much of the update to " + std::to_string(losses.size() - 1) + " more"
                        : "";
  pending.add_verdict(
      blamed.label, *blamed.op, *blamed.precision,
      {.kind = rules::classify({.loses_increments = true}),
       .error = share,
       .limit = worst.limit,
       .shape = state.update->shape,
       .evidence = "Over " + std::to_string(worst.total.steps) + " steps, " + brief(100 * share) +
                   "% of the update to " + tensor + " was rounded away" + others + '.',
       .reached = {"weight"}});
}

void Updates::report_stuck(const perturb::Twin& twin, rules::PendingFindings& pending) {
  const rules::ErrorState& state = *twin.state;
  const rules::Kernel& kernel = *state.stuck_at;
  const std::string dtype(kernel.precision->name);
  pending.add_verdict(
      kernel.label, *kernel.op, *kernel.precision,
      {.kind = rules::classify({.loses_increments = true}),
       .error = 1,
       .limit = rules::kAbsorbedShare,
       .shape = state.update->shape,
       .evidence = "This moves a running average by " + brief(100 * state.stuck_rate) +
                   "% in each step, and " + dtype + " rounds any change below " +
                   brief(50 * kernel.precision->roundoff) +
                   "% away. The average cannot forget its old values.",
       .reached = {"weight"},
       .advice = "Keep the average in float32, or use Kahan summation or stochastic rounding."});
}

std::optional<double> Updates::end_step(std::span<const Sampled> state, rules::PendingFindings& pending) {
  Compensations compensations(state);
  // One optimizer is one cause, however many tensors it moves.
  std::map<const Place*, std::vector<Loss>> by_line;
  std::map<const Place*, const perturb::Twin*> stuck;
  rules::Shortfall of_weights;
  for (const Sampled& sampled : state) {
    const perturb::Twin& twin = *sampled.twin;
    const std::optional<Total> total = add_to_total(sampled);
    if (!total) continue;
    const rules::ErrorState& known = *twin.state;
    const bool is_weight = known.update->owner != nullptr;
    const double limit = pending.chosen_tolerance(*known.moved_at).value_or(rules::kAbsorbedShare);
    const bool is_absorbed = rules::is_absorbed(*total, known.update->before->size(), limit);
    const bool is_stuck = known.stuck_at && !is_weight && limit < 1;
    const bool is_lost = (is_absorbed || is_stuck || total->last.share() > rules::kMediumSeverity) &&
                         !compensations.exist_for(sampled);
    if (is_absorbed && is_lost)
      by_line[known.moved_at->label.place].push_back({.twin = &twin, .total = *total, .limit = limit});
    if (is_stuck && is_lost) {
      const perturb::Twin*& first = stuck[known.stuck_at->label.place];
      if (first == nullptr || twin.last_use < first->last_use) first = &twin;
    }
    if (!is_weight) continue;
    const double weight = static_cast<double>(c10::multiply_integers(known.update->shape)) /
                          static_cast<double>(known.update->before->size());
    of_weights.wanted += weight * total->last.wanted;
    of_weights.lost += is_lost ? weight * total->last.lost : 0;
  }
  for (const auto& [line, twin] : stuck) {
    if (!by_line.contains(line) && !sites_.contains(line)) report_stuck(*twin, pending);
  }
  for (auto& [line, losses] : by_line) {
    std::ranges::sort(losses, {},
                      [](const Loss& each) { return each.twin->last_use; });  // the same in every run
    report(losses, pending);
  }

  std::erase_if(totals_, [&](const auto& entry) { return entry.second.last_step < step_ - kMemory; });
  ++step_;
  return of_weights.wanted > 0 ? std::optional(of_weights.share()) : std::nullopt;
}

}  // namespace freebench::handlers
