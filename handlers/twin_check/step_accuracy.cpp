#include "handlers/twin_check/step_accuracy.h"

#include <ranges>

#include "compare/checksums.h"
#include "compare/measures.h"
#include "compare/precision.h"
#include "grad/error_shares.h"
#include "handlers/twin_check/error_states.h"
#include "rules/runs.h"

namespace freebench::handlers {
namespace {

const std::string kAccuracy = "the step's accuracy";
constexpr std::size_t kMostShares = 200;  // for one step in a report

void add_to(rules::StepError& error, const rules::ErrorState& state) {
  if (state.status != rules::ErrorState::Status::kTracked) return;
  error.add(std::isinf(state.reported_error()) ? HUGE_VAL : state.absolute, state.norm, state.count,
            state.rest_error);
}

}  // namespace

StepAccuracy::StepAccuracy(Context& context, perturb::Shadow& shadow, rules::PendingFindings& pending)
    : context_(context), shadow_(shadow), pending_(pending) {
  if (!shadow.context.substitutes) tape_.emplace();
}

void StepAccuracy::will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  if (!tape_ || context_.queue.defers()) return;
  if (shadow_.twins.has_room_for(tape_->bytes(), checked.replay->device()))
    return tape_->will_run(checked, run);
  tape_.reset();
  tape_did_not_fit_ = true;
  if (context_.options.explain)
    context_.report.warn(
        "explain: a step's wide run does not fit twin_memory; raise that, or use a smaller batch");
}

void StepAccuracy::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  if (tape_ && !context_.queue.defers()) tape_->ran(checked, run);
  if (checked.pairs.empty()) return;
  step_.wide = coarser(step_.wide, &compare::precision_of(run.dtype));
  step_.precision = coarser(step_.precision, checked.precision);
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
    note_if_infinite(loss_.state);
    loss_ = {twin, state_of(*twin)};
    loss_kernel_ = {checked.label, checked.op, checked.named, checked.precision};
  } else if (checked.pairs.front().actual.dim() > 0 &&
             twin->lineage.role != perturb::Lineage::Role::kLevels && !twin->is_state &&
             (has_seen_module_ ? is_in_module
                               : checked.replay->records_graph() || checked.op->is(Family::kCompiledResult) ||
                                     !has_seen_backward_)) {
    of_last_call_.push_back({twin, state_of(*twin)});
  }
}

void StepAccuracy::settle_output() {
  for (Latest& each : of_last_call_) {
    if (const perturb::TwinRef twin = each.twin.lock(); twin && !twin->is_internal) output_ = std::move(each);
  }
  of_last_call_.clear();
}

/// For one that is no root: a program may skip such a step, and then neither keeps nor reads its loss. But
/// the number may also be no loss, and turn out harmless.
void StepAccuracy::note_if_infinite(std::shared_ptr<const rules::ErrorState> loss) {
  if (!loss) return;
  context_.queue.then(kAccuracy, [this, loss = std::move(loss)] {
    if (loss->has_infinity && loss->cause)
      step_.infinite_losses.try_emplace(loss->cause->origin->label.place, loss);
  });
}

void StepAccuracy::is_root(perturb::Twin& loss) {
  const bool is_last = loss_.twin.lock().get() == &loss;
  context_.queue.then(
      kAccuracy, [this, state = state_of(loss), last = is_last ? loss_kernel_ : std::nullopt] {
        if (!state->has_infinity) return;
        if (state->cause && std::isinf(state->cause->peak))
          return pending_.reach(*state, rules::Reach::kLoss);
        if ((!last && !state->origin) || pending_.has_reported_non_finite() || pending_.leaves_given) return;
        const rules::Kernel& kernel = last ? *last : *state->origin;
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
                      [this, rest = compare::rest_of(real, twin->values, context_.queue.readout())] {
                        step_.output.of_rest = std::max(step_.output.of_rest, rest->relative());
                      });
}

void StepAccuracy::end_forward() {
  settle_output();
  if (!loss_.state && !output_.state) return;
  if (context_.queue.defers()) measure_rest_of_output();
  context_.queue.then(
      kAccuracy, [this, loss = std::exchange(loss_, {}).state, output = std::exchange(output_, {}).state] {
        if (loss) add_to(step_.loss, *loss);
        if (output) add_to(step_.output, *output);
      });
}

void StepAccuracy::is_lower_bound(std::string_view why) { new_gaps_.insert(why); }

void StepAccuracy::stays_lower_bound(std::string_view why) {
  is_lower_bound(why);
  if (context_.queue.may_defer()) lasting_gaps_.insert(why);
}

void StepAccuracy::twins_were_dropped() {
  is_lower_bound("tensors beyond twin_memory");
  tape_did_not_fit_ = tape_did_not_fit_ || tape_.has_value();
  tape_.reset();
}

void StepAccuracy::measure(const perturb::TwinRef& twin, const void* parameter, std::string name) {
  const c10::Storage storage(twin->real.lock());
  const at::Tensor real =
      storage && twin->values.defined() ? compare::flat_view(storage, twin->real_dtype) : at::Tensor();
  if (!real.defined() || shadow_.twins.find(real) != twin) {  // it has been summed over the ranks since
    return context_.queue.then(kAccuracy, [this, state = state_of(*twin)] { add_to(step_.unnamed, *state); });
  }
  if (compare::find_precision(real.scalar_type()) == nullptr) return;
  context_.queue.then(
      kAccuracy, [this, parameter, gradient = Gradient{.name = std::move(name), .twin = twin},
                  measured = compare::measure(real, twin->values, {}, context_.queue.readout()),
                  state = state_of(*twin)]() mutable {
        if (state->status == rules::ErrorState::Status::kLost)
          return void(step_.gaps.insert("twins that lost their tensors"));
        const Distance distance = measured->distance.of_whole();
        step_.format = coarser(step_.format, state->precision);
        const NonFinite& counts = distance.non_finite;
        const bool is_finite = mismatches(counts) + counts.shared_nan + counts.shared_infinite == 0;
        gradient.distance = distance;
        if (!is_finite) gradient.distance.error = HUGE_VAL;
        gradient.is_zero =
            is_finite &&
            (distance.reference == 0 ||
             (state->wide != nullptr && rules::is_exactly_zero(distance, *state->precision, *state->wide)));
        if (parameter != nullptr) return void(step_.parameters[parameter] = gradient);
        step_.unnamed.add(gradient.distance);
        std::optional<Gradient>& worst = step_.worst_unnamed;
        if (!gradient.is_zero && (!worst || gradient.error() > worst->error())) worst = gradient;
      });
}

void StepAccuracy::gradients_done(std::span<const perturb::TwinRef> gradients) {
  if (gradients.empty() || step_.precision == nullptr || shadow_.context.substitutes) return;
  has_seen_backward_ = true;
  const bool accumulates = std::exchange(step_.has_run_backward, true);
  context_.queue.then(kAccuracy, [this] { step_.gaps.merge(new_gaps_); });
  std::unordered_map<const c10::StorageImpl*, perturb::TwinRef> by_storage;
  for (const perturb::TwinRef& twin : gradients) {
    if (twin->values.defined()) by_storage.emplace(twin->real._unsafe_get_target(), twin);
  }
  std::vector<perturb::TwinRef> measured;
  context_.host->for_each_parameter(
      [&](const std::string& module, std::string_view name, const at::Tensor& weight) {
        const at::Tensor& gradient = weight.unsafeGetTensorImpl()->grad();
        const auto entry = by_storage.extract(gradient.defined() ? intercept::storage_of(gradient) : nullptr);
        if (!entry) return;
        measure(measured.emplace_back(entry.mapped()), weight.unsafeGetTensorImpl(),
                (module.empty() ? "" : module + '.').append(name));
      });
  if (measured.empty()) {
    // What comes back of gradients that were sent is exact as far as this rank knows, and would dilute them.
    const bool were_sent = by_storage.size() < gradients.size();
    if (were_sent && accumulates)
      context_.queue.then(kAccuracy,
                          [this] { step_.gaps.insert("the sum of sharded gradients over backward passes"); });
    for (const perturb::TwinRef& twin : gradients) {
      if (!were_sent || !twin->values.defined()) measure(measured.emplace_back(twin), nullptr, "");
    }
  }
  if (!tape_ || context_.queue.defers()) return;
  const std::optional<double> error = whole_gradient().relative();
  explain_far_off_gradient();
  explain(measured, error);
  if (shrinking() * error.value_or(0) > rules::default_tolerance(*step_.precision))
    pending_.add_shares(step_.shares, error.value_or(0), is_quantized() ? *step_.format : *step_.precision);
}

StepAccuracy::Error StepAccuracy::whole_gradient() const {
  if (step_.parameters.empty()) return step_.unnamed;
  Error whole;
  for (const auto& [parameter, gradient] : step_.parameters) whole.add(gradient.distance);
  return whole;
}

double StepAccuracy::shrinking() const {
  const double norm = std::sqrt(whole_gradient().reference);
  return step_.has_run_backward && norm < usual_gradient_.norm() ? norm / usual_gradient_.norm() : 1;
}

bool StepAccuracy::calls_for_shares(std::optional<double> error) const {
  return error && std::isfinite(*error) && step_.precision != nullptr &&
         (context_.options.explain || (shrinking() * *error > rules::default_tolerance(*step_.precision) &&
                                       rules::is_much_worse(explained_error_, *error)));
}

void StepAccuracy::explain(std::span<const perturb::TwinRef> twins, std::optional<double> error) {
  std::optional<grad::Tape> tape = std::exchange(tape_, std::nullopt);
  if (!tape || !calls_for_shares(error)) return;
  explained_error_ = error.value_or(0);
  step_.shares = shares_of(std::move(*tape), twins);
}

std::vector<rules::SiteShare> StepAccuracy::shares_of(grad::Tape tape,
                                                      std::span<const perturb::TwinRef> twins) {
  std::vector<rules::SiteShare> shares;
  attempt(context_.report, "the error's shares", [&] {
    context_.host->let_others_run([&] { shares = grad::error_shares(std::move(tape), twins); });
  });
  return shares;
}

/// The worst that the whole gradient's norm hides, if that calls for its shares.
const StepAccuracy::Gradient* StepAccuracy::far_off_gradient() const {
  const Error whole = whole_gradient();
  if (step_.parameters.empty() || !(whole.relative() <= rules::default_tolerance(*step_.precision)) ||
      pending_.has_finding() || is_quantized())
    return nullptr;
  const Gradient* worst = nullptr;
  for (const auto& [parameter, each] : step_.parameters) {
    if (!each.is_zero && rules::is_far_off(each.distance, whole.typical(), *step_.precision) &&
        (worst == nullptr || each.distance.relative() > worst->distance.relative()))
      worst = &each;
  }
  const double error = worst != nullptr ? worst->distance.relative() : 0;
  return shrinking() * error > rules::far_off(*step_.precision) &&
                 rules::is_much_worse(explained_parameter_error_, error)
             ? worst
             : nullptr;
}

void StepAccuracy::explain_far_off_gradient() {
  const Gradient* worst = far_off_gradient();
  const std::array twin{worst != nullptr ? worst->twin.lock() : nullptr};
  if (worst == nullptr || !twin[0] || !tape_) return;
  explained_parameter_error_ = worst->distance.relative();
  pending_.add_shares(shares_of(tape_->copy(), twin), explained_parameter_error_, *step_.precision,
                      worst->name);
}

Accuracy StepAccuracy::entry() const {
  Accuracy made{.step = context_.locator.step(),
                .loss_error = step_.loss.relative(),
                .gradient_error = whole_gradient().relative(),
                .output_error = step_.output.relative(),
                .from_branches = rules::share_of_branches(step_.shares),
                .tolerance = rules::default_tolerance(*step_.precision),
                .wide_dtype = std::string(step_.wide->name)};
  if (step_.parameters.empty() && step_.worst_unnamed) made.parameter_error = step_.worst_unnamed->error();
  for (const auto& [parameter, gradient] : step_.parameters) {
    const std::optional<double> error = gradient.error();
    if (gradient.is_zero || std::tie(error, made.parameter) < std::tie(made.parameter_error, gradient.name))
      continue;
    made.parameter = gradient.name;
    made.parameter_error = error;
  }
  for (const rules::SiteShare& site : step_.shares | std::views::take(kMostShares)) {
    const Label& label = site.kernel->label;
    made.shares.push_back({label.place->file, label.place->line, label.place->module, label.api(),
                           name_of(label.stage), site.share});
  }
  made.lower_bound.assign(step_.gaps.begin(), step_.gaps.end());
  return made;
}

void StepAccuracy::end_step() {
  if (shadow_.context.substitutes) return;
  settle_output();
  note_if_infinite(loss_.state);
  context_.queue.flush();
  if (!step_.has_run_backward) {
    const std::array last{(output_.state ? output_ : loss_).twin.lock()};
    end_forward();
    context_.queue.flush();
    step_.gaps.merge(new_gaps_);
    if (last[0]) explain(last, (step_.output.is_measured ? step_.output : step_.loss).relative());
  }
  for (const auto& [place, loss] : step_.infinite_losses) {
    if (!loss->may_be_deliberate()) pending_.reach(*loss, rules::Reach::kLoss);
  }
  loss_ = output_ = {};  // of a forward pass after the last backward one
  if (step_.precision != nullptr) {
    const Accuracy made = entry();
    const std::optional<double> error = made.gradient_error ? made.gradient_error : made.output_error;
    if (error || made.loss_error) {
      context_.report.add(made);
      const bool needs_blame = calls_for_shares(error) || far_off_gradient() != nullptr;
      if (needs_blame && tape_did_not_fit_) context_.report.unseen(unseen::kBlame);
      context_.wants_shares = context_.options.explain || (needs_blame && !tape_did_not_fit_);
    }
  }
  tape_.reset();
  if (context_.wants_shares || !context_.report.has_accuracy()) {
    tape_.emplace();
    tape_did_not_fit_ = false;
  }
  if (const double norm = std::sqrt(whole_gradient().reference); std::isfinite(norm))
    usual_gradient_.add(norm);
  usual_gradient_.begin(usual_gradient_.step() + 1);
  step_ = {};
  new_gaps_ = lasting_gaps_;
}

}  // namespace freebench::handlers
