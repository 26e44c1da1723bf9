#include "session/shadow_pipeline.h"

#include "intercept/capture.h"
#include "intercept/operator_cache.h"
#include "intercept/retry.h"
#include "intercept/side_effects.h"

namespace freebench {

using intercept::Call;
using intercept::Interest;
using Takes = intercept::Replay::Takes;

/// One call of the program's, and the listener for the kernels within it.
struct ShadowPipeline::Frame final : Listener {
  Frame(ShadowPipeline& within, const Operator& called) : pipeline(within), op(called) {}

  Interest interest_in(const Operator& inner) override {
    // Before an operator in place, such as silu_, autograd copies the value that backward will need.
    if (hears_only_copies) {
      const bool is_above_autograd =
          !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
      return inner.is(Family::kSavesCopy) && is_above_autograd ? Interest::kCall : Interest::kNone;
    }
    const std::optional<Skip> skip = perturb::Shadow::ignores(inner);
    outcome->skipped(skip);
    return skip ? Interest::kNone : Interest::kCall;
  }
  void on_call(Call& call) override {
    const bool is_copy = std::exchange(hears_only_copies, false);
    pipeline.route(*this, call, /*is_internal=*/is_copy || !is_on_subclass);
    hears_only_copies = is_copy;
  }
  intercept::OpaqueMode opaque_mode() override { return intercept::OpaqueMode::kWhole; }
  bool guarded(const auto& work) { return attempt(*outcome, *op.name, work); }

  ShadowPipeline& pipeline;
  const Operator& op;
  Selection selection;
  std::shared_ptr<Outcome> outcome = std::make_shared<Outcome>();  // the queue may have to finish it
  std::unique_ptr<intercept::Replay> for_derivative;
  const at::Tensor* leaf = nullptr;  // whose gradient it sets
  bool hears_only_copies = false;
  bool has_looked_within = false;
  bool is_on_subclass = false;
  bool has_run_twice = false;
};

/// What one kernel keeps from before its real call.
struct ShadowPipeline::Kernel {
  perturb::CheckedCall checked;
  std::optional<intercept::Replay> replay;
  std::optional<perturb::TwinRun> twins;
  handlers::TwinHandler::Judge judge;
  std::optional<intercept::SideEffects> effects;  // of a custom operator
  std::optional<Skip> skip;
};

void ShadowPipeline::check(Call& call) {
  Frame frame(*this, call.op());
  frame.guarded([&] { select(frame, call); });
  route(frame, call, /*is_internal=*/false);
  frame.guarded([&] { name_nodes(frame, call); });
  shadow_.then(*frame.op.name, [&report = context_->report, op = frame.op.name, outcome = frame.outcome,
                                label = std::move(frame.selection.label)] {
    outcome->count(report, label, *op, Skip::kView);
  });
}

void ShadowPipeline::select(Frame& frame, const Call& call) {
  Selection& selection = frame.selection;
  frame.leaf = shadow_.call_begins(call);
  if (frame.op.writes) derivatives_.saver.before_write(call);
  selector_.select_kernels(frame.op, [&] { return shadow_.updates_chosen_weight(call); }, selection);
  if (!selection.skip && !selection.only_weights)
    frame.for_derivative = derivatives_.choose(call, selection.label);
}

/// For the program's call, and again for each kernel within it.
void ShadowPipeline::route(Frame& frame, Call& call, bool is_internal) {
  const Operator& op = call.op();
  const std::optional<Skip> never_run = op.is(Family::kComputedFactory) ? std::nullopt : op.skip;
  collectives_.before_use(call);
  frame.guarded([&] { shadow_.on_call(call); });
  if (context_->options.trace && op.is(Family::kWrapsKernels) && !call.has_subclass() &&
      context_->step_is_selected) {
    frame.outcome->skipped(op.skip);
    frame.has_looked_within = true;
    call.proceed(&frame);
  } else if (op.skip == Skip::kCollective) {
    frame.outcome->skipped(Skip::kCollective);
    frame.guarded([&] { handler_->passed(call); });
    collectives_.proceed(call);
  } else if (call.has_subclass() && (!never_run || op.is(Family::kReads) || op.writes)) {
    frame.is_on_subclass = true;
    context_->host->within_subclass([&] { call.proceed(&frame); });
  } else if (const std::optional<Skip> skip = never_run ? never_run : frame.selection.skip) {
    run_once(frame, call, *skip);
  } else if (perturb::Shadow::looks_within(call)) {
    frame.has_looked_within = true;
    proceed(frame, call, &frame);
  } else {
    run_twice(frame, call, is_internal);
  }
}

void ShadowPipeline::run_twice(Frame& frame, Call& call, bool is_internal) {
  Kernel kernel{.checked = {.label = frame.selection.label,
                            .op = &call.op(),
                            .named = frame.selection.named,
                            .is_internal = is_internal,
                            .only_weights = frame.selection.only_weights}};
  const bool is_ready = frame.guarded([&] { gather_twins(frame, call, kernel); }) && !kernel.skip;

  frame.hears_only_copies =
      is_ready && !kernel.effects && call.op().writes && kernel.replay && kernel.replay->records_graph();
  Listener* const for_copies = frame.hears_only_copies ? &frame : nullptr;
  proceed(frame, call, kernel.effects ? &*kernel.effects : for_copies, &kernel);
  frame.hears_only_copies = false;

  const bool is_judged =
      is_ready && !kernel.skip && frame.guarded([&] { judge(frame, call, kernel); }) && !kernel.skip;
  // A subclass works out its result's shape on tensors with no data.
  if (!frame.is_on_subclass || kernel.skip != Skip::kNoData) frame.outcome->skipped(kernel.skip);
  const bool is_harmless =
      kernel.skip == Skip::kNotFloating || kernel.skip == Skip::kTransfer || kernel.skip == Skip::kView;
  if (kernel.replay && !is_judged && !is_harmless)
    frame.guarded([&] { shadow_.on_rerun_failed(*kernel.replay); });
  if (kernel.effects) frame.guarded([&] { handler_->passed(call); });
}

/// The program's own call. If it finds a device's memory taken, it gets that and is made again.
void ShadowPipeline::proceed(Frame& frame, Call& call, Listener* inner, Kernel* kernel) {
  if (!shadow_.memory.has_device()) return call.proceed(inner);
  intercept::with_room(
      call, inner, [&](std::int64_t bytes) { frame.guarded([&] { shadow_.leave_room_for(bytes); }); },
      [&](bool is_last_chance) {
        frame.guarded([&] {
          shadow_.exclusively([&] {
            if (kernel == nullptr || !kernel->twins || kernel->twins->move_to_host()) return;
            kernel->skip = Skip::kMemoryLimit;
            kernel->judge = nullptr;
            kernel->twins.reset();
          });
          if (is_last_chance) derivatives_.saver.end_step();
          shadow_.give_way_on_device(is_last_chance ? perturb::Need::kLastChance : perturb::Need::kFailed);
        });
      });
}

void ShadowPipeline::gather_twins(Frame& frame, const Call& call, Kernel& kernel) {
  intercept::Replay& replay =
      kernel.replay.emplace(call, type_.traits.substitutes ? Takes::kComplex : Takes::kComplexAndFloat8);
  kernel.checked.replay = &replay;
  kernel.skip = replay.skip_reason();
  if (kernel.skip) return;
  shadow_.exclusively([&] {
    kernel.skip = kernel.twins.emplace(shadow_, kernel.checked).gather();
    if (!kernel.skip) kernel.judge = handler_->before(kernel.checked, *kernel.twins);
  });
  if (kernel.skip || !call.op().custom) return;
  kernel.effects.emplace(call, replay, *context_->host, *this, [&] {
    for (const intercept::Operand& operand : replay.operands()) {
      if (operand.is_written()) frame.guarded([&] { shadow_.forget({&operand.tensor, 1}); });
    }
  });
}

void ShadowPipeline::judge(Frame& frame, const Call& call, Kernel& kernel) {
  if (kernel.effects && !kernel.effects->finish()) return void(kernel.skip = Skip::kView);
  perturb::CheckedCall& checked = kernel.checked;
  shadow_.exclusively([&] {
    checked.results = checked.replay->finish(call);
    kernel.skip = checked.replay->skip_reason();
    if (kernel.skip) return;
    kernel.twins->run();
    handlers::measure(checked, context_->queue);
    compare::Lazy<Measurement> measured = kernel.judge();
    if (type_.then != nullptr) type_.then(checked);
    context_->queue.then(
        *checked.label.op, [outcome = frame.outcome, measured = std::move(measured), op = checked.label.op,
                            is_substituted = checked.was_substituted] {
          attempt(*outcome, *op, [&] { outcome->checked(measured->substituted(is_substituted)); });
        });
    kernel.twins->seal();
    frame.has_run_twice = true;
  });
}

void ShadowPipeline::run_once(Frame& frame, Call& call, Skip reason) {
  frame.outcome->skipped(reason);
  std::function<void()> afterwards;
  frame.guarded([&] { afterwards = shadow_.on_skipped(call, reason); });
  proceed(frame, call, nullptr);
  if (afterwards) frame.guarded(afterwards);
  frame.guarded([&] { handler_->passed(call); });
}

/// So that autograd's calls in backward find this line.
void ShadowPipeline::name_nodes(Frame& frame, const Call& call) {
  const Operator& op = frame.op;
  Label& label = frame.selection.label;
  const bool made_nodes = intercept::next_node().sequence != frame.selection.first_node;
  shadow_.call_ends(call, frame.leaf, made_nodes, frame.has_looked_within && frame.has_run_twice);
  if (label.place == nullptr && made_nodes) context_->locator.name(label = context_->locator.label(op), op);
  if (label.place != nullptr && label.stage == Stage::kForward) context_->locator.claim_nodes(label, op);
  if (!frame.has_run_twice && frame.is_on_subclass && !op.skip && !frame.outcome->has_skip())
    frame.outcome->skipped(Skip::kSubclass);
  if (!frame.has_run_twice || !frame.for_derivative) return;
  const intercept::InternalOpsGuard internal;
  const std::vector<at::Tensor> results = frame.for_derivative->finish(call);
  if (!frame.for_derivative->skip_reason())
    derivatives_.save(label, *frame.for_derivative, results, frame.selection.first_node);
}

/// Views make nodes too, and their backward may sum.
void ShadowPipeline::made_nodes(const Operator& op) noexcept {
  Outcome unused;
  attempt(unused, *op.name, [&] {
    Label label = context_->locator.label(op);
    context_->locator.name(label, op);
    if (label.stage == Stage::kForward) context_->locator.claim_nodes(label, op);
  });
}

Interest ShadowPipeline::interest_in(const Operator& op) {
  const bool is_selected = context_->step_is_selected;
  if (is_selected && (collectives_.need(op) || op.skip == Skip::kCollective)) return Interest::kCall;
  if (is_selected && selector_.has_selected() && context_->leaves.note(op)) return Interest::kCall;
  // Until a call is selected there are no twins to look after, and no backward takes its name.
  const bool has_twins = type_.traits.substitutes || selector_.has_selected();
  std::optional<Skip> skip;
  if (!is_selected && !has_twins) {
    skip = context_->scheduler.skip();
  } else if (op.skip != Skip::kCollective && !(op.writes && has_twins)) {
    // Only the program's own, since most kernels take their results' memory so.
    if (is_selected && op.skip == Skip::kFactory) return Interest::kCall;
    skip = perturb::Shadow::ignores(op);
    if (!skip && !has_twins) skip = selector_.excludes(op);
  }
  if (!skip) {
    if (has_passed_unnamed_.exchange(false)) context_->locator.disown_nodes();
    return Interest::kCall;
  }
  context_->report.skipped(*skip);
  if (has_twins || (is_selected && !selector_.excludes(op))) return Interest::kNodes;
  has_passed_unnamed_.store(true, std::memory_order_relaxed);
  return Interest::kNone;
}

void ShadowPipeline::forget_values(std::span<const at::Tensor> tensors) {
  attempt(context_->report, "a compiled region", [&] {
    collectives_.before_use(tensors);
    shadow_.forget(tensors);
  });
}

std::shared_ptr<intercept::BackwardCheck> ShadowPipeline::check_backward(
    const intercept::BackwardCheck::Function& function) {
  if (!context_->step_is_selected || !context_->checks(Stage::kBackward) || intercept::is_capturing())
    return nullptr;
  std::shared_ptr<intercept::BackwardCheck> check;
  attempt(context_->report, function.name, [&] {
    const Operator& op = intercept::opaque_operator(function.name, intercept::OpaqueCall::Sort::kRegion);
    if (const std::optional<Label> label = selector_.select_backward(op, function.backward))
      check = handler_->check_backward(*label, op, function);
  });
  return check;
}

intercept::Collectives::OnArrival ShadowPipeline::on_transfer(const intercept::Transfer& transfer) {
  auto on_arrival = handler_->check_sum(transfer, [&] { return selector_.select_collective(*transfer.op); });
  intercept::Collectives::OnArrival crossing;
  if (context_->trace_host && context_->step_is_selected) {
    Label label = context_->locator.label(*transfer.op);
    label.place = context_->locator.here();
    label.layer = perturb::kShadow;
    crossing = handler_->cross(transfer, label);
  }
  shadow_.on_transfer(transfer, /*is_followed=*/crossing != nullptr);
  if (!crossing) return on_arrival;
  return [on_arrival, crossing](const intercept::Transfer& done, bool has_arrived) {
    crossing(done, has_arrived);
    if (on_arrival) on_arrival(done, has_arrived);
  };
}

void ShadowPipeline::begin_step(std::int64_t step, bool is_selected, bool is_on_rank) {
  shadow_.exclusively([&] {
    Pipeline::begin_step(step, is_selected, is_on_rank);
    selector_.begin_step();
  });
}

at::Tensor ShadowPipeline::wide_value(const at::Tensor& tensor, std::optional<at::Device> device) {
  if (context_->trace_host) collectives_.before_use({&tensor, 1});
  return shadow_.wide_value(tensor, device.value_or(tensor.device()));
}

void ShadowPipeline::update_begins(std::span<const at::Tensor> weights) {
  if (context_->step_is_selected && selector_.has_selected() && !intercept::is_capturing())
    shadow_.exclusively([&] { handler_->update_begins(weights); });
}

void ShadowPipeline::finish_step() {
  if (context_->trace_host) attempt(context_->report, "the trace", [&] { handler_->trace_step(); });
  derivatives_.end_step();
  shadow_.exclusively([&] {
    shadow_.end_step([&] { handler_->end_step(); });
    context_->memory = shadow_.memory.use();
  });
}

ShadowPipeline::ShadowPipeline(std::shared_ptr<SessionContext> context, const handlers::HandlerType& type,
                               MakeHandler make)
    : Pipeline(std::move(context)),
      type_(type),
      selector_(*context_, context_->scheduler, perturb::kShadow),
      shadow_({context_->options, type.traits.substitutes, *context_->host, context_->queue, context_->report,
               [&report = context_->report](const std::string& text) { report.warn(text); }}),
      handler_(make(shadow_)),
      derivatives_(*context_, shadow_, *handler_) {}

}  // namespace freebench
