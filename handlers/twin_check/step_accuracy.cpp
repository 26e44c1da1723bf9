#include "handlers/twin_check/step_accuracy.h"

#include <ranges>

#include "compare/checksums.h"
#include "compare/measures.h"
#include "compare/precision.h"
#include "handlers/twin_check/error_states.h"
#include "rules/runs.h"

namespace freebench::handlers {
namespace {

const std::string kAccuracy = "the step's accuracy";
constexpr std::size_t kMostShares = 200;  // for one step in a report

}  // namespace

std::vector<ErrorShare> listed(const std::vector<rules::SiteShare>& sites) {
  std::vector<ErrorShare> shares;
  for (const rules::SiteShare& site : sites | std::views::take(kMostShares)) {
    const Label& label = site.kernel->label;
    shares.push_back({label.place->file, label.place->line, label.place->module, label.api(),
                      name_of(label.stage), site.share});
  }
  return shares;
}

void add_to(rules::StepError& error, const rules::ErrorState& state) {
  if (state.status != rules::ErrorState::Status::kTracked) return;
  error.add(state.is_wrongly_infinite() ? HUGE_VAL : state.absolute, state.norm, state.rest_error);
}

void StepAccuracy::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  if (checked.pairs.empty()) return;
  step_.wide = coarser(step_.wide, &compare::precision_of(run.dtype));
  step_.precision = coarser(step_.precision, checked.precision);
  note_backward(checked);
  if (checked.label.stage == Stage::kBackward) return end_forward();
  const bool is_rehearsal = intercept::current_source() != nullptr && !checked.op->is(Family::kOpaque);
  if (!intercept::running_node() && !is_rehearsal && !checked.op->is(Family::kSavedResult))
    note_results(checked);
}

void StepAccuracy::note_results(const perturb::CheckedCall& checked) {
  const std::pair call(checked.label.op, checked.label.ordinal);
  if (std::exchange(last_call_, call) != call) settle_output();
  const perturb::TwinRef& twin = checked.pairs.front().twin;
  const bool is_in_module = checked.label.place != nullptr && checked.label.place->is_in_module;
  has_seen_module_ = has_seen_module_ || is_in_module;
  if (twin->is_loss) {
    note_if_not_finite(loss_.state);
    loss_ = {twin, state_of(*twin)};
    loss_kernel_ = {checked.label, checked.op, checked.named, checked.precision};
  } else if ((checked.pairs.front().actual.dim() > 0 || (!output_.state && !has_seen_backward_)) &&
             twin->lineage.role != perturb::Lineage::Role::kLevels && !twin->is_state &&
             (has_seen_module_ ? is_in_module
                               : checked.replay->records_graph() || checked.op->is(Family::kCompiledResult) ||
                                     !has_seen_backward_)) {
    of_last_call_.push_back({twin, state_of(*twin)});
  }
}

void StepAccuracy::settle_output() {
  for (Latest& each : of_last_call_) {
    const std::shared_ptr<const rules::Link>& link = each.state->trail;
    if (link && link->of_zero + link->of_unresolved > rules::kMajority && output_.state)
      continue;  // no size to relate to
    if (const perturb::TwinRef twin = each.twin.lock(); twin && !twin->is_internal) output_ = std::move(each);
  }
  of_last_call_.clear();
}

/// For one that is no root: a program may skip such a step, and then neither keeps nor reads its loss. But
/// the number may also be no loss, and turn out harmless.
void StepAccuracy::note_if_not_finite(std::shared_ptr<const rules::ErrorState> loss) {
  if (!loss) return;
  context_.queue.then(kAccuracy, [this, loss = std::move(loss)] {
    if (loss->is_wrongly_infinite())
      step_.non_finite_losses.try_emplace(loss->cause->origin->label.place, loss);
  });
}

void StepAccuracy::is_root(perturb::Twin& loss) {
  const bool is_last = loss_.twin.lock().get() == &loss;
  context_.queue.then(
      kAccuracy, [this, state = state_of(loss), last = is_last ? loss_kernel_ : std::nullopt] {
        if (state->residual) state->residual->is_trained_on = true;
        if (state->cause) return void(pending_.reach(*state, rules::Reach::kLoss));
        if (!state->has_infinity) return;
        if ((!last && !state->trail) || pending_.has_reported_non_finite() || pending_.leaves_given) return;
        const rules::Kernel& kernel = last ? *last : *state->trail->kernel;
        pending_.add_verdict(
            kernel.label, *kernel.op, *kernel.precision,
            {.kind = Kind::kNan,
             .error = HUGE_VAL,
             .evidence = "The loss is infinite, from an infinity that the program put in itself.",
             .reached = {"loss"},
             .is_shared = true,
             .advice = "Look for a target that is masked, or for an infinity in the batch."});
      });
}

/// A step that defers has made no second pass.
void StepAccuracy::measure_rest_of_output() {
  const perturb::TwinRef twin = output_.twin.lock();
  const c10::Storage storage = twin ? c10::Storage(twin->real.lock()) : c10::Storage();
  if (!storage || compare::find_precision(twin->real_dtype) == nullptr) return;
  const at::Tensor real = compare::flat_view(storage, twin->real_dtype);
  if (real.numel() != twin->values.numel()) return;
  context_.queue.then(kAccuracy,
                      [this, rest = compare::rest_of(real, twin->values.read(), context_.queue.readout())] {
                        step_.output.of_rest = std::max(step_.output.of_rest, rest->relative());
                      });
}

void StepAccuracy::end_forward() {
  settle_output();
  if (!loss_.state && !output_.state) return;
  if (context_.queue.defers()) measure_rest_of_output();
  context_.queue.then(kAccuracy, [this, loss = std::exchange(loss_, {}).state,
                                  output = std::exchange(output_, {}).state] {
    // A loss that is zero in exact arithmetic, as one of centred advantages is, has no relative error.
    const bool is_zero = loss && loss->is_finite() && loss->trail && loss->trail->of_zero > rules::kMajority;
    if (loss && !is_zero) add_to(step_.loss, *loss);
    if (output) add_to(step_.output, *output);
  });
}

void StepAccuracy::is_lower_bound(std::string_view why) { new_gaps_.insert(why); }

void StepAccuracy::stays_lower_bound(std::string_view why) {
  is_lower_bound(why);
  if (context_.queue.may_defer()) lasting_gaps_.insert(why);
}

void StepAccuracy::take(Explained explained) {
  // An earlier backward pass stands for this one only if it was about as wrong.
  const double earlier = step_.explained.error;
  if (explained.error == 0) explained.error = earlier;
  if (!explained.floor && !rules::is_much_worse(explained.error, earlier))
    explained.floor = step_.explained.floor;
  if (explained.shares.empty())
    std::tie(explained.shares, explained.from_branches) =
        std::tie(step_.explained.shares, step_.explained.from_branches);
  step_.explained = std::move(explained);
}

StepAccuracy::Error StepAccuracy::whole_gradient() const {
  if (step_.parameters.empty()) return step_.unnamed;
  Error whole;
  for (const auto& [parameter, gradient] : step_.parameters) whole.add(gradient.distance);
  return whole;
}

std::optional<Sink> StepAccuracy::sink_of_output() {
  const Latest& last = output_.state ? output_ : loss_;
  if (!last.state || !last.state->trail || last.state->is_wrongly_infinite()) return std::nullopt;
  Sink sink = sink_of(*last.state, rules::Reach::kOutput);
  if (const perturb::TwinRef twin = last.twin.lock(); twin && judge_.tape.get() != nullptr)
    attach(sink, *twin, *judge_.tape.get(), /*copies=*/false);
  return sink;
}

void StepAccuracy::describe(intercept::StepFacts& facts) const {
  facts.precision = coarser(step_.precision, &kFloat64)->name;
  facts.wide = coarser(step_.wide, &kFloat64)->name;
  for (const auto* gaps : {&step_.gaps, &new_gaps_}) {
    for (const std::string_view each : *gaps) facts.not_followed.emplace(each);
  }
  facts.not_followed.erase(kSumOfPasses);
}

Accuracy StepAccuracy::entry() const {
  Accuracy made{.step = context_.locator.step(),
                .loss_error = step_.loss.relative(),
                .gradient_error = step_.error_of_job ? step_.error_of_job : whole_gradient().relative(),
                .output_error = step_.output.relative(),
                .from_branches = step_.explained.from_branches,
                .tolerance = rules::default_tolerance(*step_.precision),
                .wide_dtype = std::string(step_.wide->name),
                .floor = step_.explained.floor};
  if (step_.parameters.empty() && step_.worst_unnamed) made.parameter_error = step_.worst_unnamed->error();
  for (const auto& [parameter, gradient] : step_.parameters) {
    const std::optional<double> error = gradient.error();
    const bool is_zero = gradient.is_zero || (error > rules::kAllNoise && judge_.is_zero(gradient.name));
    if (is_zero || std::tie(error, made.parameter) < std::tie(made.parameter_error, gradient.name)) continue;
    made.parameter = gradient.name;
    made.parameter_error = error;
  }
  made.shares = listed(step_.explained.shares);
  made.lower_bound.assign(step_.gaps.begin(), step_.gaps.end());
  return made;
}

void StepAccuracy::end_step() {
  if (shadow_.context.substitutes) return;
  settle_output();
  note_if_not_finite(loss_.state);
  context_.queue.flush();
  std::optional<Sink> output = step_.has_run_backward ? std::nullopt : sink_of_output();
  if (!step_.has_run_backward) {
    end_forward();
    context_.queue.flush();
    step_.gaps.merge(new_gaps_);
  }
  for (const auto& [place, loss] : step_.non_finite_losses) {
    const bool is_harmless =
        loss->has_nan ? loss->non_finite.origin->was_harmless : loss->may_be_deliberate();
    if (!is_harmless) pending_.reach(*loss, rules::Reach::kLoss);
  }
  take(judge_.end_step(std::move(output)));
  if (judge_.constants.end_step()) step_.gaps.insert("constants that come from the dtype's limits");
  loss_ = output_ = {};  // of a forward pass after the last backward one
}

void StepAccuracy::report(std::optional<double> lost_update) {
  std::erase_if(names_,
                [](const auto& each) { return each.second.first.expired() || each.second.second.empty(); });
  if (step_.error_of_job)
    step_.gaps.erase(kSumOfPasses);
  else if (step_.sums_passes && step_.adds_in_16_bits)
    step_.gaps.insert(kSumOfPasses);
  if (step_.precision != nullptr) {
    Accuracy made = entry();
    if (made.gradient_error) {
      // A quantiser's format is part of the floor, and may well do harm.
      last_floor_ = step_.is_quantized ? 0 : made.floor.value_or(last_floor_);
      forecast_.add({sampled_gradients(), std::isfinite(last_floor_) ? last_floor_ : 0, lost_update,
                     !made.lower_bound.empty()});
      if (pending_.has_spoilt_training()) forecast_.add_non_finite();
      std::tie(made.bias, made.lost_update) = std::pair(forecast_.recent_bias(), lost_update);
      context_.report.forecast(made.step, forecast_.harm());
      if (forecast_.lacks_blame()) context_.wants_tape = true;
    }
    if (made.gradient_error || made.output_error || made.loss_error) context_.report.add(made);
  }
  step_ = {};
  new_gaps_ = lasting_gaps_;
}

}  // namespace freebench::handlers
