#include "session/pipeline.h"

#include "common/patterns.h"
#include "compare/device/fused_sums.h"
#include "config/registered.h"
#include "grad/vjp.h"
#include "handlers/check.h"
#include "intercept/capture.h"
#include "intercept/side_effects.h"
#include "intercept/subclasses.h"

namespace freebench {

using intercept::Call;
using intercept::Interest;
using perturb::Trial;

void Pipeline::judge(Trial& trial, std::shared_ptr<Outcome> outcome) {
  handlers::measure(trial, handler_->needs_ratio(),
                    type_.traits.learns_ratio ? nullptr : context_->queue.readout());
  compare::Lazy<Measurement> measured = handler_->handle(trial);
  if (type_.then != nullptr) type_.then(trial);
  if (!type_.traits.runs_again) return;
  ReportBuilder& report = context_->report;
  context_->queue.then(*trial.label.op,
                       [&report, outcome = std::move(outcome), measured = std::move(measured),
                        label = trial.label, is_substituted = trial.was_substituted] {
                         attempt(outcome ? static_cast<SkipCounter&>(*outcome) : report, *label.op, [&] {
                           Measurement result = *measured;
                           result.is_substituted = is_substituted;
                           outcome ? outcome->checked(result) : report.checked(label, result);
                         });
                       });
}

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

 private:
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

  void begin(const Call& call) {
    runner_.call_begins();
    if (op_.writes) pipeline_.saver_.before_write(call);
    first_node_ = intercept::next_node().sequence;
    if (!pipeline_.type_.traits.runs_again) return selection_.skip.reset();
    if (!pipeline_.carries_errors_) return pipeline_.selector_.select_call(op_, selection_);
    pipeline_.selector_.select_kernels(call, runner_, selection_);
    if (!selection_.skip && !selection_.only_weights && !pipeline_.keeps_twins_ &&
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
    std::optional<Skip> skip;
    bool is_sound = guarded([&] {
      if (!pipeline_.type_.traits.runs_again) return void(skip = pipeline_.handler_->before(trial));
      trial.replay = &replay.emplace(call);
      selection_.wants_vjp = selection_.wants_vjp && replay->records_graph();
      skip = replay->skip_reason() || selection_.wants_vjp ? replay->skip_reason() : selection_.skip;
      if (skip) return;

      runner_.exclusively([&] {
        skip = runner_.prepare(trial);
        if (!skip) skip = pipeline_.handler_->before(trial);
      });
      if (skip || !call.op().custom) return;
      effects.emplace(call, *replay);
      // Its own kernels may call NCCL, which no operator shows.
      if (!replay->device().is_cpu() && context_.host->rank()) replay->forbid_repeat(Skip::kMayCommunicate);
    });
    SavedCopies copies(*this);
    const bool may_save_copy = pipeline_.carries_errors_ && call.op().writes && !call.op().custom &&
                               is_sound && !skip && replay && replay->records_graph();
    call.proceed(effects ? static_cast<Listener*>(&*effects) : may_save_copy ? &copies : nullptr);
    if (effects)
      is_sound = guarded([&] {
        if (const std::optional<Skip> found = effects->found()) replay->forbid_repeat(*found);
      });
    if (is_sound && !skip) is_sound = guarded([&] { runner_.exclusively([&] { skip = finish(trial); }); });
    // A subclass works out its result's shape on tensors with no data.
    if (skip && !(is_on_subclass_ && skip == Skip::kNoData)) outcome_->skipped(*skip);
    if (replay && (!is_sound || skip) && skip != Skip::kNotFloating && skip != Skip::kTransfer)
      guarded([&] { runner_.abandon(*replay); });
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

Pipeline::Pipeline(std::shared_ptr<SessionContext> context)
    : context_(std::move(context)),
      type_(handlers::handler_types().at(context_->options.handler)),
      carries_errors_(type_.traits.runs_again &&
                      registered::layer(split_layers(context_->options.perturb).front()).carries_errors),
      keeps_twins_(carries_errors_ && type_.traits.substitutes),
      selector_(*context_, context_->scheduler),
      runner_(perturb::make_runner(
          {context_->options, type_.traits, *context_->host, context_->queue, context_->report})),
      handler_(type_.make(*context_, *runner_)),
      grad_check_(context_->options),
      saver_(context_->report, context_->options.save_on_host,
             [this](grad::SavedCall& call, auto cotangents) { check_backward(call, cotangents); }),
      collectives_(context_->report, [this](const intercept::Transfer& transfer) {
        auto on_arrival =
            handler_->transfers(transfer, [&] { return selector_.select_collective(*transfer.op); });
        runner_->transfers(transfer);
        return on_arrival;
      }) {}

Interest Pipeline::interest_in(const Operator& op) {
  const bool is_selected = context_->step_is_selected;
  if (is_selected && collectives_.need(op)) return Interest::kCall;
  // Until a call is selected there are no twins or saved inputs to look after, and no backward takes its
  // name.
  const bool holds_tensors =
      keeps_twins_ || (selector_.has_selected() && (carries_errors_ || context_->checks(Stage::kBackward)));
  std::optional<Skip> skip;
  if (!is_selected && !holds_tensors) {
    skip = context_->scheduler.skip();
  } else if (!type_.traits.runs_again) {
    skip = handler_->ignores(op);
  } else if (op.skip == Skip::kCollective) {
    if (is_selected) return Interest::kCall;
  } else if (!op.writes || !holds_tensors) {
    skip = runner_->ignores(op);
    if (!skip && !holds_tensors) skip = selector_.excludes(op);
  }
  if (!skip) {
    if (carries_errors_ && has_passed_unnamed_.exchange(false)) context_->locator.disown_nodes();
    return Interest::kCall;
  }
  context_->report.skipped(*skip);
  if (carries_errors_ && (holds_tensors || (is_selected && !selector_.excludes(op)))) return Interest::kNodes;
  has_passed_unnamed_.store(true, std::memory_order_relaxed);
  return Interest::kNone;
}

/// Views make nodes too, and their backward may sum.
void Pipeline::made_nodes(const Operator& op) noexcept {
  Outcome unused;
  attempt(unused, *op.name, [&] {
    Label label = context_->locator.label(op);
    context_->locator.name(label, op);
    if (label.stage == Stage::kForward) context_->locator.claim_nodes(label, op);
  });
}

void Pipeline::on_call(Call& call) {
  if (intercept::is_captured(call)) {
    context_->report.skipped(Skip::kCaptured);
    return call.proceed();
  }
  // Unless errors are carried through them, the calls within a tensor subclass count as the program's own.
  if (!carries_errors_ && call.op().skip != Skip::kCollective &&
      intercept::Subclasses::pass_on(call, *this, *context_->host, context_->report))
    return;
  CallFrame(*this, call.op()).run(call);
  interrupt::throw_kept();
}

void Pipeline::check_backward(grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  Trial trial{.label = call.label,
              .op = &call.replay.op(),
              .replay = &call.replay,
              .cotangents = cotangents,
              .precision = call.precision,
              .rerun = grad::rerun_vjp};
  carries_errors_ ? judge(trial) : runner_->run(trial, [&] { judge(trial); });
  context_->report.called(call.label);
}

void Pipeline::backward_begins(const at::Tensor& loss) {
  attempt(context_->report, "the loss", [&] {
    if (!context_->scheduler.backward_begins(loss)) return;
    if (const std::scoped_lock lock(mutex_); on_late_check_) on_late_check_();
  });
}

void Pipeline::on_late_check(std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  on_late_check_ = std::move(callback);
}

void Pipeline::begin_step(std::int64_t step, bool is_selected) {
  runner_->exclusively([&] {
    context_->scheduler.begin_step(is_selected);
    context_->locator.begin_step(step);
    selector_.begin_step();
  });
}

void Pipeline::end_step() {
  if (!needs_step() || intercept::is_capturing()) return;
  const intercept::InternalOpsGuard internal;
  saver_.end_step();
  grad_check_.end_step();
  collectives_.end_step();
  runner_->exclusively([&] { runner_->end_step([&] { handler_->end_step(); }); });
  for (const std::string& failure : compare::fused_kernel_failures())
    context_->report.warn("the fused measuring kernel is not used, since " + failure +
                          ". Checking is slower, and as exact");
}

void Pipeline::flush() {
  const intercept::InternalOpsGuard internal;
  collectives_.poll();
  handler_->flush();
}

}  // namespace freebench
