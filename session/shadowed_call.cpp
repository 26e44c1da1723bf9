#include "session/shadowed_call.h"

#include "intercept/side_effects.h"
#include "intercept/traverse.h"
#include "report/attempt.h"
#include "shadow/twin_run.h"

namespace freebench {
namespace {

using intercept::Call;
using intercept::Family;
using intercept::Interest;

bool is_made_of_kernels(const Call& call) {
  const intercept::Operator& op = call.op();
  const bool is_on_cpu = call.keys().highestBackendKey() <= c10::BackendComponent::CPUBit;
  if (op.is(Family::kWhole) || (op.is(Family::kWholeOffCpu) && !is_on_cpu) ||
      call.keys().has(c10::DispatchKey::Python)) {
    return false;
  }
  return op.decomposes || call.keys().has_any(c10::autocast_dispatch_keyset);
}

void for_each_operand(const Call& call, const auto& visit) {
  for (std::size_t i = 0; i < call.values().size(); ++i) {
    intercept::for_each_tensor(call.values()[i],
                               [&](const at::Tensor& each) { visit(call.op().arguments[i], each); });
  }
}

}  // namespace

bool only_passes(const intercept::Operator& op) {
  return op.skip && op.skip != Skip::kSideEffects && op.skip != Skip::kCollective && !op.writes &&
         !op.is(Family::kComputedFactory) && !op.is(Family::kReads);
}

ShadowedCall::ShadowedCall(ShadowState& state, const intercept::Operator& op)
    : state_(state), context_(state.context), op_(op) {
  if (context_.agenda.may_defer()) outcome = (kept = std::make_shared<Outcome>()).get();
}

Interest ShadowedCall::interest_in(const intercept::Operator& op) {
  if (!only_passes(op)) return Interest::kCall;
  outcome->skipped(op.skip.value_or(Skip::kView));
  return Interest::kNone;
}

void ShadowedCall::on_call(Call& call) { run(call, /*is_internal=*/!is_on_subclass_); }

void ShadowedCall::begin(const Call& call) {
  // Backward is over when the thread that built its graph goes on, whatever other threads do meanwhile.
  if (intercept::running_node()) {
    state_.in_backward = true;
  } else if (state_.in_backward && state_.graph_thread == std::this_thread::get_id() &&
             state_.in_backward.exchange(false)) {
    state_.aside([&] { state_.shadow.end_backward(); });
  }
  if (op_.writes) state_.slopes.before_write(call);
  first_node_ = intercept::next_node().sequence;
  if (op_.skip && !op_.is(Family::kComputedFactory)) return;

  excluded_ = Skip::kFiltered;  // until it is known to be wanted
  label = context_.label(op_);
  named_ = context_.locator.name(label, op_);
  if (label.stage == Stage::kBackward && !context_.checks(Stage::kBackward)) {
    excluded_ = Skip::kOtherStage;
  } else if (context_.step_is_selected()) {
    excluded_ = context_.excludes(label);
    // Its forward call was let pass, so the filters must not take it for a call of the same name.
    const bool is_narrowed = !context_.options.ops.empty() || context_.depth() == Depth::kSuspects;
    if (!excluded_ && is_narrowed && named_ == &op_ && label.stage == Stage::kBackward &&
        context_.locator.runs_unclaimed_node())
      excluded_ = context_.options.ops.empty() ? Skip::kBudget : Skip::kFiltered;
    if (!excluded_ && !state_.shadow.fixes) slope_ = state_.slopes.begin(call, label);
    is_for_weights_ = excluded_ == Skip::kFiltered && updates_chosen_weight(call);
    if (is_for_weights_) excluded_.reset();
  }
}

void ShadowedCall::run(Call& call, bool is_internal) {
  const intercept::Operator& op = call.op();
  const std::optional<Skip> skip = op.is(Family::kComputedFactory) ? std::nullopt : op.skip;
  state_.collectives.before_use(call);
  if (skip == Skip::kCollective) return communicate(call);
  if (op.is(Family::kReads)) note_reads(call);
  if (call.has_subclass() && (!skip || op.is(Family::kReads) || op.writes)) {
    is_on_subclass_ = true;  // the calls on the plain tensors within it are its kernels
    context_.host->within_subclass([&] { call.proceed(this); });
  } else if (skip || excluded_ || named_ == nullptr) {
    pass(call, skip ? *skip : excluded_.value_or(Skip::kFiltered));
  } else if (is_made_of_kernels(call)) {
    is_composite_ = true;
    call.proceed(this);
  } else {
    run_twice(call, is_internal);
  }
}

void ShadowedCall::end(const Call& call) {
  const bool made_nodes = intercept::next_node().sequence != first_node_;
  if (made_nodes && !intercept::running_node()) state_.graph_thread = std::this_thread::get_id();
  if (label.place == nullptr && made_nodes) named_ = context_.locator.name(label = context_.label(op_), op_);
  if (label.place != nullptr && label.stage == Stage::kForward) context_.locator.claim_nodes(label, op_);
  if (!has_run_twice_ && is_on_subclass_ && !op_.skip && !outcome->skip) outcome->skipped(Skip::kSubclass);
  if (!has_run_twice_) return;
  if (is_composite_) {
    const auto lock = lock_politely(state_.mutex, *context_.host);
    for (const c10::IValue& result : call.values()) {
      intercept::for_each_tensor(result, [&](const at::Tensor& each) {
        if (shadow::Twin* twin = state_.shadow.twins.peek(each)) twin->is_internal = false;
      });
    }
  }
  if (slope_) state_.slopes.end(call, label, std::move(*slope_), first_node_);
}

void ShadowedCall::note_reads(const Call& call) {
  attempt(*outcome, *call.op().name, [&] {
    state_.aside(
        [&] { for_each_operand(call, [&](auto&, const at::Tensor& each) { state_.shadow.read(each); }); });
  });
}

void ShadowedCall::communicate(Call& call) {
  outcome->skipped(Skip::kCollective);
  if (!call.op().is(Family::kTransfers)) {  // it sends copies, which have no twins
    attempt(*outcome, *call.op().name, [&] {
      state_.aside([&] {
        for_each_operand(
            call, [&](auto&, const at::Tensor& each) { state_.shadow.transfer({&each, 1}, {}, false); });
      });
    });
  }
  state_.collectives.proceed(call);
}

void ShadowedCall::pass(Call& call, Skip reason) {
  outcome->skipped(reason);
  const intercept::Operator& op = call.op();
  const bool loses_trail =
      reason == Skip::kFiltered || reason == Skip::kBudget || reason == Skip::kSideEffects;
  const bool unscales = *op.name == "aten._amp_foreach_non_finite_check_and_unscale_";
  std::vector<c10::IValue> scaler;
  if (unscales) scaler.assign(call.values().begin(), call.values().end());
  if ((op.writes && reason != Skip::kView) || loses_trail) {
    attempt(*outcome, *op.name, [&] {
      state_.aside([&] {
        for_each_operand(call, [&](auto& argument, const at::Tensor& each) {
          state_.shadow.bypass(argument, each, loses_trail);
        });
        if (*op.name == "aten._amp_update_scale_")
          state_.shadow.agenda.then(*op.name, [&tape = state_.shadow.tape] { tape.scaler_updated(); });
      });
    });
  }
  call.proceed();
  if (unscales) attempt(*outcome, *op.name, [&] { state_.aside([&] { note_scaler(scaler); }); });
}

void ShadowedCall::note_scaler(const std::vector<c10::IValue>& arguments) {
  Agenda& agenda = state_.shadow.agenda;
  const at::Tensor skips = arguments[1].toTensor().gt(0).logical_and(arguments[2].toTensor().lt(1));
  const auto is_set = [](std::span<const double> numbers) { return numbers[0] != 0; };
  agenda.then(*op_.name, [&tape = state_.shadow.tape,
                          found = compare::Readout::fetch<bool>(agenda.readout(), skips, is_set)] {
    if (*found) tape.scaler_skips();
  });
}

void ShadowedCall::run_twice(Call& call, bool is_internal) {
  const std::string& name = *call.op().name;
  std::optional<shadow::TwinRun> twin;
  std::optional<intercept::SideEffects> effects;
  std::optional<Skip> skip;
  bool goes_on = attempt(*outcome, name, [&] {
    twin.emplace(state_.shadow, call, label, *named_);
    if (call.op().custom) effects.emplace(call);
    state_.aside([&] { skip = twin->prepare(); });
  });
  // A subclass works out its result's shape on tensors with no data.
  if (skip && !(is_on_subclass_ && skip == Skip::kNoData)) outcome->skipped(*skip);
  call.proceed(effects ? &*effects : nullptr);
  goes_on = goes_on && !skip && attempt(*outcome, name, [&] {
              if (const std::optional<Skip> found = effects ? effects->found() : std::nullopt)
                throw Skipped{*found};
              state_.aside([&] {
                auto measured =
                    twin->finish(call, {.is_internal = is_internal, .only_weights = is_for_weights_});
                has_run_twice_ = true;
                state_.shadow.agenda.then(
                    name, [&name, to = outcome, alive = kept, measured = std::move(measured)] {
                      attempt(*to, name, [&] { to->include(*measured); });
                    });
              });
            });
  if (!goes_on && twin && skip != Skip::kNotFloating)
    attempt(*outcome, name, [&] { state_.aside([&] { twin->abandon(); }); });
}

bool ShadowedCall::updates_chosen_weight(const Call& call) {
  if (!op_.writes || context_.options.modules.empty() || !context_.filter.selects_operator(label))
    return false;
  bool found = false;
  state_.aside([&] {
    for_each_operand(call, [&](const intercept::Argument& argument, const at::Tensor& each) {
      found =
          found || (argument.use != intercept::Argument::Use::kRead && state_.shadow.updates.has_owner(each));
    });
  });
  return found;
}

}  // namespace freebench
