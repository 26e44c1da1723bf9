#include "handlers/twin_check/twin_check.h"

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
      accuracy_(context, shadow, pending_),
      updates_(context.locator),
      sampler_(context.options) {
  pending_.leaves_given = context.scans();
}

TwinHandler::Judge TwinCheck::before(CheckedCall& checked, perturb::TwinRun& run) {
  std::shared_ptr<KernelCheck> kernel;
  compare::Readout::together(context_.queue.readout(),
                             [&] { kernel = std::make_shared<KernelCheck>(*this, checked, run); });
  if (run.has_narrow_levels()) lose_track();
  for (const auto& function : functions_) function->will_run(checked, run);
  return [this, &checked, &run, kernel] {
    for (const auto& function : functions_) function->ran(checked, run);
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

void TwinCheck::copied(perturb::Twin& source, perturb::Twin& target) {
  context_.queue.then(kWork, [from = state_of(source), to = state_of(target)] {
    *to = *from;
    to->update = nullptr;
  });
}

void TwinCheck::unpacked(perturb::Twin& twin, const perturb::PackedValues::Match& match) {
  lose_track();
  const at::Tensor& real = match.step.tensors.after;
  KernelErrors errors(pending_, history_, /*keeps_lost_twins=*/true,
                      {match.label, match.op, match.op, match.step.format}, {}, nullptr);
  errors.add({.state = state_of(*match.source)}, /*begins_argument=*/true);
  errors.begin(/*keep_inputs=*/false);
  KernelErrors::Result result{{.measured = compare::measure(real, twin.values),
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
    case perturb::Gap::kSent:
      return accuracy_.is_lower_bound("values that went to other ranks");
  }
}

compare::Lazy<double> TwinCheck::error_of(const at::Tensor& tensor) {
  std::shared_ptr<const ErrorState> state;
  shadow_.exclusively([&] {
    if (const perturb::TwinRef twin = shadow_.twins.find(tensor)) state = state_of(*twin);
  });
  return compare::Lazy<double>(
      [state] { return state && !state->is_noise && state->norm > 0 ? state->absolute / state->norm : 0; });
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
  context_.queue.then(kWork, [this, state = state_of(*twin), is_loss = twin->is_loss] {
    pending_.reach(*state, is_loss ? Reach::kLoss : Reach::kRead);
  });
}

void TwinCheck::is_measured(perturb::Twin& twin) {
  context_.queue.then(kWork, [state = state_of(twin)] {
    if (state->is_residual && state->cause) state->cause->is_measured = true;
  });
}

void TwinCheck::escapes(perturb::Twin& twin) {
  context_.queue.then(kWork, [this, state = state_of(twin)] {
    // Gradient noise has no scale here to be judged against.
    if (state->cause && !state->cause->is_gradient_noise && !state->decision)
      pending_.reach(*state, Reach::kUnchecked);
  });
}

void TwinCheck::gradients_done(std::span<const perturb::TwinRef> gradients) {
  std::vector<std::shared_ptr<const ErrorState>> states;
  for (const perturb::TwinRef& twin : gradients) states.push_back(state_of(*twin));
  context_.queue.then(kWork, [this, states = std::move(states)] { pending_.reach_gradients(states); });
  compare::Readout::together(context_.queue.readout(), [&] { accuracy_.gradients_done(gradients); });
}

void TwinCheck::dropped(std::int64_t twins) {
  context_.report.dropped_twins(twins);
  if (twins > 0) accuracy_.twins_were_dropped();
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

void TwinCheck::end_step() {
  std::ranges::for_each(std::exchange(functions_, {}), &FunctionCheck::end);
  has_functions_ = false;
  std::vector<Sampled> sampled;
  compare::Readout* readout = context_.queue.readout();
  if (!substitutes_)
    compare::Readout::together(readout, [&] { sampled = sample_state(shadow_.twins, readout); });
  context_.queue.flush();
  accuracy_.end_step();
  shadow_.twins.for_each([&](const perturb::TwinRef& twin) {
    ErrorState& state = *state_of(*twin);
    // Levels in a wide dtype that were never scaled back may be coordinates.
    const bool is_value = twin->lineage.role != perturb::Lineage::Role::kLevels || twin->is_quantized();
    const bool is_kept = state.cause && !twin->is_internal && !twin->is_gradient && is_value;
    const Reach unless_loss = twin->is_state && !state.may_be_deliberate() ? Reach::kWeight : Reach::kKept;
    if (is_kept) pending_.reach(state, twin->is_loss ? Reach::kLoss : unless_loss);
    if (substitutes_) state = {};
  });
  updates_.end_step(sampled, pending_);
  shadow_.twins.for_each([](const perturb::TwinRef& twin) {
    if (twin->lineage.role != perturb::Lineage::Role::kData)
      state_of(*twin)->update.reset();  // it may outlast the step
  });
  detours_.end_step();
  history_.end_step();
  sampler_.end_step();
  pending_.flush();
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
  if (!is_new && cause.is_unexplained && verdict.error <= rules::kJump * before.error &&
      context_.report.recur(before.label))
    return;
  const bool explains = !is_new && !before.is_explained && now.is_explained;
  context_.report.flag(now.label, {&verdict, 1}, explains ? &before.label : nullptr);
  before = now;
}

}  // namespace freebench::handlers
