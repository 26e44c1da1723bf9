#pragma once

#include <c10/util/ScopeExit.h>

#include "common/patterns.h"
#include "config/registered.h"
#include "grad/vjp.h"
#include "handlers/check.h"
#include "intercept/references.h"
#include "intercept/side_effects.h"
#include "intercept/subclasses.h"
#include "session/pipeline.h"

namespace freebench {

using intercept::Call;
using intercept::Interest;
using perturb::Trial;

/// One call of the program's, and the listener for the kernels within it.
class CallFrame final : public intercept::Listener {
 public:
  CallFrame(Pipeline& pipeline, const Operator& op)
      : pipeline_(pipeline), context_(*pipeline.context_), runner_(*pipeline.runner_), op_(op) {
    if (may_defer_) outcome_ = std::make_shared<Outcome>();
  }

  void run(Call& call) {
    guarded([&] { begin(call); });
    try {
      route(call, /*is_internal=*/false);
    } catch (...) {
      context_.report.skipped(Skip::kRaised);
      throw;
    }
    if (pipeline_.carries_errors_) guarded([&] { end(call); });
    const auto count = [&report = context_.report, op = op_.name, outcome = outcome_,
                        label = std::move(selection_.label),
                        otherwise = pipeline_.carries_errors_ ? std::optional(Skip::kView) : std::nullopt] {
      outcome->count(report, label, *op, otherwise);
    };
    may_defer_ ? runner_.exclusively([&] { context_.queue.then(*op_.name, count); }) : count();
  }

  static inline thread_local bool is_within_custom_call = false;

 private:
  static std::vector<at::Tensor> written_by(const intercept::Replay& replay) {
    std::vector<at::Tensor> written;
    for (const intercept::Operand& operand : replay.operands()) {
      if (operand.is_written()) written.push_back(operand.tensor);
    }
    return written;
  }

  /// Before an operator in place, such as silu_, autograd copies the value that backward will need.
  struct SavedCopies final : Listener {
    explicit SavedCopies(CallFrame& within) : frame(within) {}
    Interest interest_in(const Operator& op) override {
      const bool is_above_autograd =
          !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
      return op.is(Family::kSavesCopy) && is_above_autograd ? Interest::kCall : Interest::kNone;
    }
    void on_call(Call& call) override { frame.route(call, /*is_internal=*/true); }

    CallFrame& frame;
  };

  bool guarded(const auto& work) { return attempt(*outcome_, *op_.name, work); }

  Interest interest_in(const Operator& op) override {
    const std::optional<Skip> skip = runner_.ignores(op);
    if (skip) outcome_->skipped(*skip);
    return skip ? Interest::kNone : Interest::kCall;
  }
  void on_call(Call& call) override { route(call, /*is_internal=*/!is_on_subclass_); }
  intercept::OpaqueMode opaque_mode() override { return intercept::OpaqueMode::kWhole; }

  void begin(const Call& call) {
    runner_.call_begins();
    if (op_.writes) pipeline_.saver_.before_write(call);
    first_node_ = intercept::next_node().sequence;
    if (!pipeline_.type_.traits.runs_again) return selection_.skip.reset();
    if (!pipeline_.carries_errors_) return pipeline_.selector_.select_call(op_, selection_);
    pipeline_.selector_.select_kernels(call, runner_, selection_);
    if (!selection_.skip && !selection_.only_weights && pipeline_.type_.traits.only_checks &&
        context_.checks(Stage::kBackward) && !context_.queue.defers())
      for_grad_check_ = pipeline_.grad_check_.choose(call, selection_.label);
  }

  void route(Call& call, bool is_internal) {
    const Operator& op = call.op();
    const bool runs_again = pipeline_.type_.traits.runs_again;
    const bool takes_it_anyway =
        !runs_again || (pipeline_.carries_errors_ && op.is(Family::kComputedFactory));
    const bool is_never_run = op.skip && !takes_it_anyway;
    pipeline_.collectives_.before_use(call);
    guarded([&] { runner_.sees(call); });
    if (op.skip == Skip::kCollective) {
      if (runs_again || !op.is(Family::kTransfers)) outcome_->skipped(Skip::kCollective);
      guarded([&] { pipeline_.handler_->passed(call); });
      pipeline_.collectives_.proceed(call);
    } else if (pipeline_.carries_errors_ && call.has_subclass() &&
               (!is_never_run || op.is(Family::kReads) || op.writes)) {
      is_on_subclass_ = true;  // the calls on the plain tensors within it are its kernels
      context_.host->within_subclass([&] { call.proceed(this); });
    } else if (is_never_run || (selection_.skip && !selection_.wants_vjp)) {
      run_once(call, (is_never_run ? op.skip : selection_.skip).value_or(Skip::kFiltered));
    } else if (runner_.looks_within(call)) {
      has_looked_within_ = true;
      call.proceed(this);
    } else {
      run_twice(call, is_internal);
    }
  }

  void run_once(Call& call, Skip reason) {
    outcome_->skipped(reason);
    std::function<void()> afterwards;
    guarded([&] { afterwards = runner_.skips(call, reason); });
    call.proceed();
    if (afterwards) guarded(afterwards);
    guarded([&] { pipeline_.handler_->passed(call); });
  }

  std::optional<Skip> prepare(Trial& trial) {
    const intercept::Replay& replay = *trial.replay;
    selection_.wants_vjp = selection_.wants_vjp && replay.records_graph();
    std::optional<Skip> skip =
        replay.skip_reason() || selection_.wants_vjp ? replay.skip_reason() : selection_.skip;
    if (skip) return skip;
    runner_.exclusively([&] {
      skip = runner_.prepare(trial);
      if (!skip) skip = pipeline_.handler_->before(trial);
    });
    return skip;
  }

  void run_twice(Call& call, bool is_internal) {
    Trial trial{.label = selection_.label,
                .call = &call,
                .op = &call.op(),
                .named = selection_.named,
                .is_internal = is_internal,
                .only_weights = selection_.only_weights};
    std::optional<intercept::Replay> replay;
    std::optional<intercept::SideEffects> effects;
    std::function<bool()> has_changed_state;
    std::optional<Skip> skip;
    bool is_sound = guarded([&] {
      if (!pipeline_.type_.traits.runs_again) return void(skip = pipeline_.handler_->before(trial));
      trial.replay =
          &replay.emplace(call, /*takes_float8=*/pipeline_.carries_errors_ && !pipeline_.keeps_twins_);
      skip = prepare(trial);
      if (skip || !call.op().custom) return;
      effects.emplace(call, *replay, pipeline_,
                      [&] { guarded([&] { runner_.forget(written_by(*replay)); }); });
      // Its own kernels may call NCCL, which no operator shows.
      if (!replay->device().is_cpu() && context_.host->rank()) replay->forbid_repeat(Skip::kMayCommunicate);
      if (call.opaque() == nullptr) has_changed_state = context_.host->note_state();
    });
    SavedCopies copies(*this);
    const bool may_save_copy = pipeline_.carries_errors_ && call.op().writes && !call.op().custom &&
                               is_sound && !skip && replay && replay->records_graph();
    {
      const bool outer = std::exchange(is_within_custom_call, effects.has_value());
      const auto at_end = c10::make_scope_exit([&] { is_within_custom_call = outer; });
      call.proceed(effects ? static_cast<Listener*>(&*effects) : may_save_copy ? &copies : nullptr);
    }
    if (has_changed_state)
      is_sound = guarded([&] {
        if (has_changed_state()) replay->forbid_repeat(Skip::kSideEffects);
      });
    if (effects && effects->has_only_launched() &&
        !call.op().reference->is_set()) {  // they were checked by themselves
      outcome_->skipped(Skip::kView);
      return void(guarded([&] { pipeline_.handler_->passed(call); }));
    }
    if (effects && is_sound)
      is_sound = guarded([&] {
        if (const std::optional<Skip> found = effects->found()) replay->forbid_repeat(*found);
      });
    if (is_sound && !skip) is_sound = guarded([&] { runner_.exclusively([&] { skip = finish(trial); }); });
    // A subclass works out its result's shape on tensors with no data.
    if (skip && !(is_on_subclass_ && skip == Skip::kNoData)) outcome_->skipped(*skip);
    if (replay && (!is_sound || skip) && skip != Skip::kNotFloating && skip != Skip::kTransfer)
      guarded([&] { runner_.abandon(*replay); });
    if (effects) guarded([&] { pipeline_.handler_->passed(call); });
  }

  std::optional<Skip> finish(Trial& trial) {
    if (trial.replay != nullptr) {
      trial.results = trial.replay->finish(*trial.call);
      if (const auto reason =
              trial.replay->skip_reason() ? trial.replay->skip_reason() : runner_.rejects(trial))
        return reason;
      if (selection_.wants_vjp && !save_for_backward(*trial.replay, trial.results))
        context_.report.skipped(Skip::kNoDerivative);
    }
    if (selection_.skip) return selection_.skip;
    runner_.run(trial, [&] { pipeline_.judge(trial, pipeline_.carries_errors_ ? outcome_ : nullptr); });
    has_run_twice_ = true;
    return std::nullopt;
  }

  bool save_for_backward(const intercept::Replay& replay, std::span<const at::Tensor> results) {
    grad::SavedCall saved{selection_.label, replay, perturb::precision_of_call(replay, results)};
    saved.label.stage = Stage::kBackward;
    return pipeline_.saver_.save(std::move(saved), results, first_node_);
  }

  void end(const Call& call) {
    const bool made_nodes = intercept::next_node().sequence != first_node_;
    runner_.call_ends(call, made_nodes, has_looked_within_ && has_run_twice_);
    Label& label = selection_.label;
    if (label.place == nullptr && made_nodes) context_.locator.name(label = context_.locator.label(op_), op_);
    if (label.place != nullptr && label.stage == Stage::kForward) context_.locator.claim_nodes(label, op_);
    if (!has_run_twice_ && is_on_subclass_ && !op_.skip && !outcome_->has_skip())
      outcome_->skipped(Skip::kSubclass);
    if (!has_run_twice_ || !for_grad_check_) return;
    const intercept::InternalOpsGuard internal;
    const std::vector<at::Tensor> results = for_grad_check_->finish(call);
    if (!for_grad_check_->skip_reason()) save_for_backward(*for_grad_check_, results);
  }

  Pipeline& pipeline_;
  SessionContext& context_;
  perturb::Runner& runner_;
  const Operator& op_;
  Selection selection_;
  Outcome own_outcome_;
  bool may_defer_ = pipeline_.carries_errors_ && context_.queue.may_defer();
  // It owns one only if the queue may have to finish it.
  std::shared_ptr<Outcome> outcome_{std::shared_ptr<Outcome>(), &own_outcome_};
  std::unique_ptr<intercept::Replay> for_grad_check_;
  std::uint64_t first_node_ = 0;
  bool has_looked_within_ = false;
  bool is_on_subclass_ = false;
  bool has_run_twice_ = false;
};

}  // namespace freebench
