// The part of a step's accuracy that is about its gradients.
#include <ranges>

#include "compare/checksums.h"
#include "compare/measures.h"
#include "compare/precision.h"
#include "handlers/samples.h"
#include "handlers/twin_check/error_states.h"
#include "handlers/twin_check/step_accuracy.h"
#include "rules/runs.h"

namespace freebench::handlers {
namespace {

const std::string kGradients = "the step's gradients";

std::string path_of(const std::string& module, std::string_view name) {
  return (module.empty() ? "" : module + '.').append(name);
}

/// A gradient of no known parameter goes by its position in its backward pass.
std::string lasting_name(const std::string& name, std::size_t position) {
  return name.empty() ? std::to_string(position) : name;
}

}  // namespace

void StepAccuracy::note_backward(const perturb::CheckedCall& checked) {
  const perturb::ResultPair& first = checked.pairs.front();
  const bool is_models = checked.label.stage == Stage::kBackward ||
                         (checked.label.place != nullptr && checked.label.place->is_in_module);
  if (step_.has_handed_over && first.written && (first.twin->is_state || !is_models) &&
      checked.op->is(Family::kAdds))
    step_.adds_in_16_bits = step_.adds_in_16_bits || first.actual.itemsize() == 2;
  const auto is_number = [](const intercept::Operand& each) { return each.tensor.numel() == 1; };
  if (checked.label.stage == Stage::kBackward && first.actual.numel() == 1 &&
      std::ranges::all_of(checked.replay->operands(), is_number))
    context_.queue.then(kGradients, [this, seed = first.measured] {
      pending_.origins.seed_became(seed->distance.reference);
    });
}

void StepAccuracy::gradient_arrived(const at::Tensor& leaf) {
  if (names_.contains(leaf.unsafeGetTensorImpl())) return;
  const auto add = [&](const at::Tensor& tensor, const std::string& name) {
    names_.try_emplace(tensor.unsafeGetTensorImpl(), intercept::WeakTensor(tensor.getIntrusivePtr()), name);
  };
  context_.host->for_each_parameter([&](const std::string& module, std::string_view name,
                                        const at::Tensor& weight) { add(weight, path_of(module, name)); });
  add(leaf, "");
}

const std::string* StepAccuracy::name_of_leaf(const c10::TensorImpl* leaf) const {
  const auto found = names_.find(leaf);
  return found == names_.end() || found->second.second.empty() ? nullptr : &found->second.second;
}

void StepAccuracy::gradient_handed_over(const perturb::TwinRef& twin, bool is_in_hook) {
  for (const perturb::LeafGradient& each : twin->of_leaves) {
    const c10::TensorImpl* leaf = each.leaf._unsafe_get_target();
    const std::string* name = name_of_leaf(leaf);
    if (name == nullptr && !is_in_hook) continue;  // such as an input of a checkpointed module
    measure(twin, {.name = name != nullptr ? *name : "", .parameter = leaf, .is_handed_over = true}, &each);
    step_.handed_over.insert(leaf);
    twin->is_handed_over = step_.has_handed_over = true;
  }
}

void StepAccuracy::measure(const perturb::TwinRef& twin, Gradient gradient,
                           const perturb::LeafGradient* part) {
  const c10::Storage storage(twin->real.lock());
  const at::Tensor flat =
      storage && twin->values.defined() ? compare::flat_view(storage, twin->real_dtype) : at::Tensor();
  const bool is_whole =
      part == nullptr || !flat.defined() || c10::multiply_integers(part->sizes) >= flat.numel();
  const auto part_of = [&](const at::Tensor& all) {
    return is_whole ? all : intercept::plain_view(all, part->sizes, part->strides, part->offset);
  };
  const at::Tensor real = part_of(flat);
  if (!real.defined() || shadow_.twins.find(real) != twin) {  // it has been summed over the ranks since
    return context_.queue.then(kGradients,
                               [this, state = state_of(*twin)] { add_to(step_.unnamed, *state); });
  }
  if (compare::find_precision(real.scalar_type()) == nullptr) return;
  const at::Tensor wide = part_of(twin->values.read());
  compare::Readout* const readout = context_.queue.readout();
  gradient.real_sample = sample_of(real, readout);
  gradient.wide_sample = sample_of(wide, readout);
  gradient.storage = twin->real;
  gradient.twin = twin;
  if (Sink kept; gradient.is_handed_over && is_whole && judge_.tape.get() != nullptr) {
    attach(kept, *twin, *judge_.tape.get(), /*copies=*/true);
    gradient.parts = std::move(kept.parts);
  }
  context_.queue.then(
      kGradients, [this, gradient = std::move(gradient), measured = compare::measure(real, wide, {}, readout),
                   state = state_of(*twin)] { enter(gradient, measured->distance.of_whole(), *state); });
  // Or all residues would be restored at once.
  if (readout != nullptr && twin->values.was_residue()) readout->make_copies();
}

void StepAccuracy::enter(Gradient gradient, const Distance& distance, const rules::ErrorState& state) {
  if (state.status == rules::ErrorState::Status::kLost)
    return void(step_.gaps.insert("twins that lost their tensors"));
  const NonFinite& counts = distance.non_finite;
  const bool is_finite = mismatches(counts) + counts.shared_nan + counts.shared_infinite == 0;
  gradient.distance = distance;
  if (!is_finite) gradient.distance.error = HUGE_VAL;
  gradient.is_zero =
      is_finite &&
      (distance.reference == 0 ||
       (state.wide != nullptr && rules::is_exactly_zero(distance, *state.precision, *state.wide)));
  step_.is_quantized = step_.is_quantized || state.explained > 0;
  step_.of_this_pass.emplace_back(gradient).state = std::make_shared<const rules::ErrorState>(state);
  gradient.parts.clear();
  if (gradient.parameter == nullptr) {
    step_.unnamed.add(gradient.distance);
    std::optional<Gradient>& worst = step_.worst_unnamed;
    if (!gradient.is_zero && (!worst || gradient.error() > worst->error())) worst = gradient;
    return;
  }
  Gradient& known = step_.parameters[gradient.parameter];
  if (known.is_handed_over) add_earlier_passes(gradient, known);
  known = std::move(gradient);
}

/// A stack that takes the gradient of each pass adds them up itself, where no twin follows.
void StepAccuracy::add_earlier_passes(Gradient& now, const Gradient& before) {
  if (now.storage == before.storage) {  // autograd has added to what came back
    if (now.twin.owner_before(before.twin) || before.twin.owner_before(now.twin))
      step_.gaps.insert(kSumOfPasses);
    return;
  }
  rules::GradientSum& sum = now.sum.emplace(before.sum.value_or(rules::GradientSum()));
  if (!before.sum) sum.add(before.distance, *before.real_sample, *before.wide_sample);
  sum.add(now.distance, *now.real_sample, *now.wide_sample);
  std::tie(now.distance, now.real_sample, now.wide_sample) = std::tuple(sum.distance(), sum.real, sum.wide);
  now.is_zero = now.is_zero && before.is_zero;
  step_.sums_passes = true;
}

void StepAccuracy::gradients_done(std::span<const perturb::TwinRef> gradients) {
  const std::unordered_set<const void*> handed_over = std::exchange(step_.handed_over, {});
  if ((gradients.empty() && handed_over.empty()) || step_.precision == nullptr || shadow_.context.substitutes)
    return;
  has_seen_backward_ = true;
  const bool accumulates = std::exchange(step_.has_run_backward, true);
  context_.queue.then(kGradients, [this, gaps = std::exchange(new_gaps_, lasting_gaps_)] {
    step_.gaps.insert(gaps.begin(), gaps.end());
  });
  std::unordered_map<const c10::StorageImpl*, perturb::TwinRef> by_storage;
  for (const perturb::TwinRef& twin : gradients) {
    if (twin->values.defined()) by_storage.emplace(twin->real._unsafe_get_target(), twin);
  }
  // What comes back of gradients that were sent is exact as far as this rank knows, and would dilute them.
  const bool were_sent = by_storage.size() < gradients.size();
  bool has_parameters = !handed_over.empty();
  context_.host->for_each_parameter(
      [&](const std::string& module, std::string_view name, const at::Tensor& weight) {
        const at::Tensor& gradient = weight.unsafeGetTensorImpl()->grad();
        const auto entry = by_storage.find(gradient.defined() ? intercept::storage_of(gradient) : nullptr);
        // Once a stack has taken some, a parameter may also hold what it has made of them.
        if (entry == by_storage.end() || !handed_over.empty()) return;
        measure(by_storage.extract(entry).mapped(),
                {.name = path_of(module, name), .parameter = weight.unsafeGetTensorImpl()});
        has_parameters = true;
      });
  for (const perturb::TwinRef& twin : gradients) {
    if (!by_storage.contains(twin->real._unsafe_get_target())) continue;
    for (const perturb::LeafGradient& each : twin->of_leaves) {
      const std::string* name = name_of_leaf(each.leaf._unsafe_get_target());
      if (name == nullptr) continue;
      // A stack is about to take one that its module no longer shows.
      measure(twin, {.name = *name, .parameter = each.leaf._unsafe_get_target(), .is_handed_over = true},
              &each);
      has_parameters = true;
    }
  }
  if (!has_parameters && were_sent && accumulates)
    context_.queue.then(kGradients, [this] { step_.gaps.insert(kSumOfPasses); });
  for (const perturb::TwinRef& twin : gradients) {
    if (!has_parameters && (!were_sent || !twin->values.defined())) measure(twin, {});
  }
  context_.queue.then(kGradients, [this] { judge_gradients(); });
}

void StepAccuracy::judge_gradients() {
  std::vector<Distance> distances;
  std::ranges::transform(step_.of_this_pass, std::back_inserter(distances), &Gradient::distance);
  const double typical = rules::typical_size(distances);
  std::vector<Sink> parts;
  std::vector<std::string> names;
  step_.of_last_pass = std::exchange(step_.of_this_pass, {});
  for (std::size_t position = 0; Gradient& each : step_.of_last_pass) {
    std::optional<Sink> part = judge_.gradient(*std::exchange(each.state, nullptr),
                                               each.is_handed_over ? nullptr : each.twin.lock().get());
    if (part && each.is_handed_over) part->parts = std::exchange(each.parts, {});
    each.parts.clear();
    const std::string name = lasting_name(each.name, position++);
    if (!part) continue;
    names.push_back(name);
    std::tie(part->parameter, part->distance, part->norm) =
        std::tie(each.name, each.distance.error, each.distance.reference);
    part->error = each.distance.relative();
    // One that underflows matters however small it is.
    part->is_judged =
        !each.is_zero && (each.distance.subnormal > 0 || !rules::is_next_to_nothing(each.distance, typical));
    parts.push_back(std::move(*part));
  }
  if (!std::isfinite(whole_gradient().squares)) parts.clear();
  if (!parts.empty() && forecast_.lacks_blame()) blame_bias(parts, names);
  take(judge_.judge_gradients(std::move(parts)));
}

void StepAccuracy::blame_bias(std::vector<Sink> parts, std::span<const std::string> names) {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    for (Sink::Part& part : parts[i].parts) part.bias = forecast_.direction_of(names[i]);
  }
  if (const auto shares = judge_.blame_bias(whole_of(parts))) forecast_.blame(listed(*shares));
}

std::vector<rules::SampledGradient> StepAccuracy::sampled_gradients() const {
  std::vector<rules::SampledGradient> sampled;
  const auto add = [&](const Gradient& each) {
    sampled.push_back(
        {lasting_name(each.name, sampled.size()), each.distance, *each.real_sample, *each.wide_sample});
  };
  std::ranges::for_each(step_.parameters | std::views::values, add);
  if (sampled.empty()) std::ranges::for_each(step_.of_last_pass, add);
  return sampled;
}

}  // namespace freebench::handlers
