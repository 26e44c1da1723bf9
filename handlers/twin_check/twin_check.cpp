#include "handlers/twin_check/twin_check.h"

#include <unordered_set>

#include "compare/precision.h"
#include "handlers/twin_check/kernel_check.h"
#include "intercept/traverse.h"
#include "rules/diagnosis.h"

namespace freebench::handlers {
namespace {

using rules::ErrorState;
using rules::Reach;

const std::string kWork = "the shadow";

}  // namespace

TwinCheck::TwinCheck(Context& context, perturb::Shadow& shadow)
    : TwinHandler(context, shadow),
      substitutes_(context.handler.substitutes),
      pending_(context.options, substitutes_,
               [this](const auto& cause, const Verdict& verdict) { report_once(cause, verdict); }),
      judge_(context, shadow, pending_),
      accuracy_(context, shadow, pending_, judge_),
      updates_(context.locator),
      sampler_(context.options) {
  pending_.leaves_given = context.scans();
  shadow.keeps_gradients = shadow.keeps_digits = context.options.trace;
}

TwinHandler::Judge TwinCheck::before(CheckedCall& checked, perturb::TwinRun& run) {
  std::shared_ptr<KernelCheck> kernel;
  compare::Readout::together(context_.queue.readout(),
                             [&] { kernel = std::make_shared<KernelCheck>(*this, checked, run); });
  if (run.has_narrow_levels()) lose_track();
  for (const auto& function : functions_) function->will_run(checked, run);
  return [this, &checked, &run, kernel] {
    for (const auto& function : functions_) function->ran(checked, run);
    if (context_.trace_host) note_data(checked);
    return kernel->judge();
  };
}

std::shared_ptr<intercept::BackwardCheck> TwinCheck::check_backward(
    const Label& label, const Operator& op, const intercept::BackwardCheck::Function& function) {
  if (substitutes_ || context_.queue.defers()) return nullptr;
  const auto flag_it = [this](const Label& at, const Operator& of, const Precision& precision,
                              const Verdict& verdict) {
    if (verdict.excuse.empty()) accuracy_.is_lower_bound("a wrong backward, which it shares");
    flag(at, of, precision, verdict);
  };
  std::shared_ptr<FunctionCheck> made;
  shadow_.exclusively([&] {
    if (!sampler_.chooses(op, label)) return;
    std::erase_if(functions_, [](const auto& each) { return each->has_ended(); });
    made = functions_.emplace_back(
        std::make_shared<FunctionCheck>(context_, shadow_, flag_it, label, op, function));
    has_functions_ = true;
  });
  return made;
}

void TwinCheck::passed(const intercept::Call& call) {
  if (context_.trace_host && call.op().skip == Skip::kRandom && call.values()[0].isTensor())
    shadow_.exclusively([&] { note_draws(call.values()[0].toTensor()); });
  if (!has_functions_) return;
  std::vector<std::shared_ptr<FunctionCheck>> functions;
  shadow_.exclusively([&] {
    functions = functions_;
    if (call.op().skip == Skip::kCollective) lose_track();
    if (!call.op().writes || !call.op().skip) return;
    for (const at::Tensor& written : intercept::tensors_in(call.values())) {
      for (const auto& function : functions)
        function->record([&](grad::Tape& tape) { tape.forget(written); });
    }
  });
  if (call.op().custom) std::ranges::for_each(functions, &FunctionCheck::custom_call_ended);
}

void TwinCheck::lose_track() { std::ranges::for_each(functions_, &FunctionCheck::lost_track); }

void TwinCheck::copied(const CheckedCall& copy, const perturb::TwinRef& source,
                       const perturb::TwinRef& target) {
  if (grad::Tape* tape = judge_.tape.get()) tape->copied(copy, *source, target);
  context_.queue.then(kWork, [from = state_of(*source), to = state_of(*target)] {
    *to = *from;
    to->update = nullptr;
  });
}

void TwinCheck::sampled(perturb::Twin& whole, perturb::Twin& sample) {
  const double share = static_cast<double>(sample.values.numel()) / static_cast<double>(whole.values.numel());
  context_.queue.then(kWork,
                      [from = state_of(whole), to = state_of(sample), share, count = sample.values.numel()] {
                        *to = *from;
                        to->update = nullptr;
                        to->absolute *= std::sqrt(share);
                        to->norm *= std::sqrt(share);
                        to->count = count;
                      });
}

void TwinCheck::unpacked(perturb::Twin& twin, const perturb::PackedValues::Match& match) {
  lose_track();
  const at::Tensor& real = match.step.tensors.after;
  KernelErrors errors(pending_, /*keeps_lost_twins=*/true,
                      {match.label, match.op, match.op, match.step.format}, {}, nullptr);
  errors.add({.state = state_of(*match.source)}, /*begins_argument=*/true);
  errors.begin(/*keep_inputs=*/false);
  KernelErrors::Result result{{.measured = compare::measure(real, twin.values.get()),
                               .own = match.step.format,
                               .shape = {real.numel()},
                               .wide = &compare::precision_of(twin.values.scalar_type())}};
  result.quantizer = quantizers_.judge(match.step, match.label, nullptr);
  *state_of(twin) = errors.state_of(result).value_or(ErrorState());
}

void TwinCheck::on_gap(perturb::Gap gap) {
  switch (gap) {
    case perturb::Gap::kUnchecked:
      lose_track();
      return accuracy_.is_lower_bound("unchecked calls");
    case perturb::Gap::kWrittenUnseen:
      return detours_.was_written_unseen();
    case perturb::Gap::kLevelsLost:
      return accuracy_.is_lower_bound("quantised values that were packed or looked up");
    case perturb::Gap::kReinterpreted:
      return accuracy_.is_lower_bound("operations on the bits of floating values");
    case perturb::Gap::kSampled:
      return accuracy_.is_lower_bound("values that were followed only on a sample");
  }
}

compare::Lazy<double> TwinCheck::error_of(const at::Tensor& tensor) {
  std::shared_ptr<const ErrorState> state;
  shadow_.exclusively([&] {
    if (const perturb::TwinRef twin = shadow_.twins.find(tensor)) state = state_of(*twin);
  });
  return compare::Lazy<double>([state] {
    return state && state->trail && state->trail->of_zero <= rules::kMajority && state->norm > 0
               ? state->absolute / state->norm
               : 0;
  });
}

void TwinCheck::is_read(const at::Tensor& tensor, perturb::Twin* twin) {
  for (const auto& function :
       functions_) {  // the program takes its values out of torch, and may bring them back
    function->record([&](const grad::Tape& tape) {
      if (tape.holds(tensor)) throw Skipped{Skip::kNotFollowed};
    });
  }
  if (twin == nullptr) return;
  // Where a twin has no error, as in a batch that was only copied, nothing is lost with it.
  const ErrorState& known = *state_of(*twin);
  if (tensor.is_floating_point() && (known.absolute > 0 || context_.queue.defers())) detours_.is_read(tensor);
  facts_.has_reads = facts_.has_reads || (known.absolute > 0 && !twin->is_loss);
  add_sink(*twin, twin->is_loss ? Reach::kLoss : Reach::kRead);
}

void TwinCheck::add_sink(perturb::Twin& twin, Reach reach) {
  // What the kernel gave is gone: the program has the twin, rounded.
  if (substitutes_ && !state_of(twin)->is_finite() &&
      twin.values.get().to(twin.real_dtype).isfinite().all().item<bool>())
    return;
  context_.queue.then(
      kWork, [this, reach, state = state_of(twin), present = context_.queue.defers() ? nullptr : &twin] {
        substitutes_ ? void(pending_.reach(*state, reach)) : judge_.add(*state, present, reach);
      });
}

void TwinCheck::is_measured(perturb::Twin& twin, bool if_magnitude) {
  context_.queue.then(kWork, [if_magnitude, state = state_of(twin)] {
    if (state->residual && (state->is_magnitude || !if_magnitude)) state->residual->is_measured = true;
  });
}

void TwinCheck::escapes(perturb::Twin& twin) {
  if (twin.values.is_floating_point()) add_sink(twin, Reach::kUnchecked);
}

void TwinCheck::gradients_done(std::span<const perturb::TwinRef> gradients) {
  for (const perturb::TwinRef& twin : gradients) {
    if (substitutes_) add_sink(*twin, Reach::kGradient);
  }
  compare::Readout::together(context_.queue.readout(), [&] { accuracy_.gradients_done(gradients); });
}

void TwinCheck::gradient_handed_over(const perturb::TwinRef& gradient, bool is_in_hook) {
  compare::Readout::together(context_.queue.readout(),
                             [&] { accuracy_.gradient_handed_over(gradient, is_in_hook); });
}

void TwinCheck::gradient_sent(perturb::Twin& gradient) {
  if (!gradient.is_handed_over) return add_sink(gradient, Reach::kGradient);
  // It has been judged, but may have overflowed since.
  context_.queue.then(kWork,
                      [this, state = state_of(gradient)] { pending_.reach(*state, Reach::kGradient); });
}

void TwinCheck::values_sent(perturb::Twin& twin) {
  context_.queue.then(kWork, [this, state = state_of(twin)] {
    if (state->absolute > 0) accuracy_.is_lower_bound("values that went to other ranks");
  });
}

void TwinCheck::look_for_discards() {
  if (!pending_.origins.asks_for_discards()) return;
  const auto is_finite = [](const at::Tensor& each) {
    return !each.defined() || each.numel() == 0 || intercept::skip_reason(each) == Skip::kNoData ||
           (!intercept::skip_reason(each) && each.isfinite().all().item<bool>());
  };
  const std::vector<at::Tensor> leaves = context_.leaves.alive();
  pending_.origins.were_discarded(!leaves.empty() && std::ranges::all_of(leaves, [&](const at::Tensor& leaf) {
    return is_finite(leaf.unsafeGetTensorImpl()->grad()) && is_finite(leaf);
  }));
}

void TwinCheck::dropped(std::int64_t twins) {
  context_.report.dropped_twins(twins);
  if (twins > 0) accuracy_.is_lower_bound("twins that were dropped for lack of memory");
  lose_track();
  judge_.tape.give_up();
}

void TwinCheck::not_followed(perturb::Twin& choices) {
  context_.queue.then(kWork, [this, state = state_of(choices)] {
    if (!state->decision) return;
    accuracy_.is_lower_bound("routing that changes shapes");
    if (auto cause = rules::diagnose_routing(*state)) pending_.add(std::move(*cause));
  });
}

void TwinCheck::may_be_stale(perturb::Twin& twin, const compare::Lazy<bool>& is_stale) {
  context_.queue.then(kWork, [is_stale, state = state_of(twin)] {
    if (*is_stale) *state = {.status = ErrorState::Status::kLost, .lost_by = Skip::kHiddenWrite};
  });
}

void TwinCheck::gradients_summed_over_ranks() {
  context_.queue.then(kWork, [this] { pending_.has_received = true; });
}

void TwinCheck::scaler_checked(const at::Tensor& skips) {
  const auto is_set = [](std::span<const double> numbers) { return numbers[0] != 0; };
  context_.queue.then(kWork,
                      [this, found = compare::Readout::fetch<bool>(context_.queue.readout(), skips, is_set)] {
                        if (*found) pending_.origins.scaler_skips(true);
                      });
}

void TwinCheck::scaler_updated() {
  context_.queue.then(kWork, [this] { pending_.origins.scaler_skips(false); });
}

void TwinCheck::add_kept_tensors() {
  std::vector<perturb::TwinRef> kept;
  shadow_.twins.for_each([&](const perturb::TwinRef& twin) {
    // Levels in a wide dtype that were never scaled back may be coordinates.
    const bool is_value = twin->lineage.role != perturb::Lineage::Role::kLevels || twin->is_quantized();
    if (!twin->is_internal && !twin->is_gradient && is_value && judge_.is_suspect(*state_of(*twin)) &&
        (judges_update() || state_of(*twin)->is_wrongly_infinite()))
      kept.push_back(twin);
  });
  // What only autograd holds is no result. Backward has let go of all that.
  std::unordered_set<const c10::StorageImpl*> held;
  const auto may_be_saved = [](const perturb::TwinRef& twin) { return twin->is_in_graph && !twin->is_state; };
  if (!pending_.has_backward && std::ranges::any_of(kept, may_be_saved) &&
      context_.host->for_each_held_tensor(
          [&](const at::Tensor& each) { held.insert(intercept::storage_of(each)); })) {
    std::erase_if(kept, [&](const perturb::TwinRef& twin) {
      return may_be_saved(twin) && !held.contains(twin->real._unsafe_get_target());
    });
  }
  std::ranges::sort(kept, {}, [](const perturb::TwinRef& twin) { return twin->state->trail->order; });
  for (const perturb::TwinRef& twin : kept) {
    const Reach unless_loss =
        twin->is_state && !twin->state->may_be_deliberate() ? Reach::kWeight : Reach::kKept;
    add_sink(*twin, twin->is_loss ? Reach::kLoss : unless_loss);
  }
  context_.queue.flush();
}

void TwinCheck::end_step() {
  std::ranges::for_each(std::exchange(functions_, {}), &FunctionCheck::end);
  has_functions_ = false;
  std::vector<Sampled> sampled;
  compare::Readout* readout = context_.queue.readout();
  std::vector<perturb::Samples::Written> written;
  if (!substitutes_) {
    compare::Readout::together(readout, [&] {
      written = shadow_.samples.end_step();
      sampled = sample_state(shadow_.twins, readout);
      detours_.end_update(shadow_);
    });
  }
  context_.queue.flush();
  add_kept_tensors();
  accuracy_.end_step();
  if (substitutes_) shadow_.twins.for_each([](const perturb::TwinRef& twin) { *state_of(*twin) = {}; });
  const std::optional<double> lost_update =
      judges_update() ? updates_.end_step(sampled, pending_) : std::nullopt;
  report_non_finite_state(written, shadow_, pending_);
  shadow_.twins.for_each([](const perturb::TwinRef& twin) {
    if (twin->lineage.role != perturb::Lineage::Role::kData)
      state_of(*twin)->update.reset();  // it may outlast the step
  });
  detours_.end_step();
  sampler_.end_step();
  look_for_discards();
  pending_.flush();
  if (!substitutes_) accuracy_.report(lost_update);
}

void TwinCheck::explain(const rules::Cause& cause, Label& label, Verdict& verdict) {
  Label opaque = cause.amplified_at->label;
  const std::pair site(opaque.op, opaque.place);
  if (cause.explain && verdict.excuse.empty() && !explained_.contains(site)) {
    auto& [explanation, script] = explained_[site];
    const auto explain_it = [&](const ScriptPlace& place) {
      attempt(context_.report, "the explanation of " + *opaque.op,
              [&] { explanation = cause.explain(place); });
      return explanation.has_script;
    };
    cause.origin == cause.amplified_at ? void(script = context_.reproducers.write_script(opaque, explain_it))
                                       : void(explain_it({}));
  }
  const auto known = explained_.find(site);
  if (known == explained_.end()) return;
  const auto& [explanation, script] = known->second;
  if (explanation.source) {
    opaque.place = context_.locator.within(*opaque.place, *explanation.source);
    opaque.stack = opaque.place->stack;
    std::tie(verdict.path.back().file, verdict.path.back().line) =
        std::tie(opaque.place->file, opaque.place->line);
  }
  if (cause.origin != cause.amplified_at) {
    // As among operators, a sum that cancels is blamed itself, unless a cast has rounded its terms.
    if (!explanation.kind || cause.origin->outer->is(Family::kCasts)) return;
    verdict.path = {verdict.path.back()};
    verdict.path[0].role = "origin";
    verdict.evidence.clear();
  }
  label = opaque;
  const bool is_evident = verdict.kind == Kind::kNondeterministic || verdict.kind == Kind::kOverflow;
  if (explanation.kind && (!is_evident || explanation.kind == Kind::kCompiler))
    verdict.kind = *explanation.kind;
  if (!explanation.evidence.empty())
    verdict.evidence += (verdict.evidence.empty() ? "" : " ") + explanation.evidence;
  if (!script.empty()) verdict.script = script;
}

/// Without experiments, the same fault may be blamed on another call. It must not become a second finding.
void TwinCheck::report_once(const rules::Cause& cause, Verdict verdict) {
  Label origin = cause.origin->label;
  explain(cause, origin, verdict);
  const Label& grew = cause.amplified_at->label;
  const bool is_note = !verdict.excuse.empty();
  const Reported now{.label = origin, .error = verdict.error, .is_explained = !cause.is_unexplained};
  const auto [entry, is_new] = reported_.try_emplace({grew.op, grew.stage, grew.place, is_note}, now);
  Reported& before = entry->second;
  if (!is_new && cause.is_unexplained && verdict.error <= rules::kAboveFloor * before.error &&
      context_.report.recur(before.label))
    return;
  const bool explains = !is_new && !before.is_explained && now.is_explained;
  context_.report.flag(now.label, {&verdict, 1}, explains ? &before.label : nullptr);
  before = now;
}

}  // namespace freebench::handlers
