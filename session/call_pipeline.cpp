#include "session/call_pipeline.h"

#include "common/patterns.h"
#include "grad/vjp.h"
#include "intercept/side_effects.h"

namespace freebench {

void CallPipeline::check(intercept::Call& call) {
  const Operator& op = call.op();
  Outcome outcome;
  Selection selection;
  attempt(outcome, *op.name, [&] {
    if (op.writes) saver_.before_write(call);
    selector_.select_call(op, selection);
  });
  collectives_.before_use(call);
  if (op.skip || (selection.skip && !selection.wants_vjp)) {
    outcome.skipped(op.skip ? op.skip : selection.skip);
    op.skip == Skip::kCollective ? collectives_.proceed(call) : call.proceed();
  } else {
    run_twice(call, selection, outcome);
  }
  outcome.count(context_->report, selection.label, *op.name, std::nullopt);
}

void CallPipeline::run_twice(intercept::Call& call, Selection& selection, Outcome& outcome) {
  const std::string& name = *call.op().name;
  std::optional<intercept::Replay> replay;
  std::optional<intercept::SideEffects> effects;
  attempt(outcome, name, [&] {
    outcome.skipped(prepare(replay.emplace(call), selection));
    if (outcome.is_clear() && call.op().custom) effects.emplace(call, *replay, *context_->host, *this);
  });
  call.proceed(effects ? &*effects : nullptr);
  if (!outcome.is_clear()) return;
  attempt(outcome, name, [&] {
    outcome.skipped(effects && !effects->finish() ? Skip::kView : finish(call, *replay, selection));
  });
}

std::optional<Skip> CallPipeline::prepare(intercept::Replay& replay, Selection& selection) {
  if (replay.skip_reason()) return replay.skip_reason();
  selection.wants_vjp = selection.wants_vjp && replay.records_graph();
  if (selection.skip && !selection.wants_vjp) return selection.skip;
  const intercept::InternalOpsGuard internal;
  context_->queue.note(replay.device());
  if (perturb::precision_of_call(replay, {}) == nullptr && !replay.op().custom) return Skip::kNotFloating;
  if (!replay.records_graph()) replay.keep_only_rows([](const at::Tensor& /*indices*/) { return true; });
  replay.prepare(/*keep_operands=*/true);
  return std::nullopt;
}

std::optional<Skip> CallPipeline::finish(const intercept::Call& call, intercept::Replay& replay,
                                         const Selection& selection) {
  const intercept::InternalOpsGuard internal;
  const std::vector<at::Tensor> results = replay.finish(call);
  if (replay.skip_reason()) return replay.skip_reason();
  const auto is_new = [&](const at::Tensor& each) { return replay.is_new(each); };
  if (std::ranges::none_of(results,
                           [&](const auto& each) { return is_new(each) && each.is_floating_point(); }))
    return std::ranges::any_of(results, is_new) ? Skip::kNotFloating : Skip::kView;
  if (selection.wants_vjp && !saver_.save(selection.label, replay, results, selection.first_node))
    context_->report.skipped(Skip::kNoDerivative);
  if (selection.skip) return selection.skip;
  run_layers({.label = selection.label,
              .op = &replay.op(),
              .replay = &replay,
              .results = results,
              .precision = perturb::precision_of_call(replay, results),
              .rerun = perturb::rerun_forward,
              .may_substitute = selection.label.stage == Stage::kForward});
  return std::nullopt;
}

void CallPipeline::check_vjp(grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  run_layers({.label = call.label,
              .op = &call.replay.op(),
              .replay = &call.replay,
              .cotangents = cotangents,
              .precision = call.precision,
              .rerun = grad::rerun_vjp});
  context_->report.called(call.label);
}

/// Each layer's run counts in coverage by itself.
void CallPipeline::run_layers(perturb::CheckedCall checked) {
  for (const perturb::RegisteredLayer& layer : layers_) {
    attempt(context_->report, *checked.label.op, [&] {
      checked.rerun(checked, layer, context_->queue);
      const compare::Lazy<Measurement> measured = handler_->handle(checked);
      if (type_.then != nullptr) type_.then(checked);
      context_->queue.then(*checked.label.op, [&report = context_->report, measured, label = checked.label,
                                               is_substituted = checked.was_substituted] {
        report.checked(label, measured->substituted(is_substituted));
      });
    });
  }
}

intercept::Interest CallPipeline::interest_in(const Operator& op) {
  // Until a call is selected there are no saved inputs to look after.
  const bool holds_tensors = selector_.has_selected() && context_->checks(Stage::kBackward);
  std::optional<Skip> skip;
  if (!needs_step() && !holds_tensors) {
    skip = context_->scheduler.skip();
  } else if (op.skip != Skip::kCollective && !(needs_step() && collectives_.need(op)) &&
             !(op.writes && holds_tensors)) {
    skip = op.skip || holds_tensors ? op.skip : selector_.excludes(op);
  }
  if (skip) context_->report.skipped(*skip);
  return skip ? intercept::Interest::kNone : intercept::Interest::kCall;
}

intercept::Collectives::OnArrival CallPipeline::on_transfer(const intercept::Transfer& transfer) {
  return handler_->check_sum(transfer, [&] { return selector_.select_collective(*transfer.op); });
}

void CallPipeline::begin_step(std::int64_t step, bool is_selected, bool is_on_rank) {
  Pipeline::begin_step(step, is_selected, is_on_rank);
  selector_.begin_step();
}

void CallPipeline::finish_step() {
  saver_.end_step();
  handler_->end_step();
}

CallPipeline::CallPipeline(std::shared_ptr<SessionContext> context, const handlers::HandlerType& type)
    : Pipeline(std::move(context)),
      type_(type),
      selector_(*context_, context_->scheduler,
                perturb::find_layer(split_layers(context_->options.perturb).front()).name),
      handler_(type.make != nullptr ? type.make(*context_)
                                    : std::make_unique<handlers::CallCheck>(*context_)),
      saver_(context_->report, context_->options.save_on_host,
             std::bind_front(&CallPipeline::check_vjp, this)) {
  std::ranges::transform(split_layers(context_->options.perturb), std::back_inserter(layers_),
                         perturb::find_layer);
}

}  // namespace freebench
