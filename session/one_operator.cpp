#include <c10/core/GradMode.h>

#include <algorithm>

#include "handlers/handler.h"
#include "intercept/aside.h"
#include "intercept/side_effects.h"
#include "perturb/layers.h"
#include "perturb/plan.h"
#include "report/attempt.h"
#include "session/checker.h"
#include "session/reductions.h"
#include "session/subclasses.h"
#include "session/trials.h"

namespace freebench {
namespace {

using intercept::Call;
using intercept::Replay;

/// Backward is checked by vjp, call by call. The user's own backward code may have side effects, so it never
/// runs twice: the operators within it are checked one by one instead.
class OneOperator final : public Checker {
 public:
  explicit OneOperator(std::shared_ptr<Context> context)
      : context_(std::move(context)),
        ledger_(context_->ledger),

        handler_(handlers::make_handler(context_->options, ledger_, context_->agenda)),
        saver_(ledger_, context_->options.save_on_host, [this](const grad::SavedCall& call, auto cotangents) {
          ledger_.called(call.label);
          sweep(call.label, call.replay, cotangents,
                [&](const Layer& layer) { return backward_trial(call, cotangents, layer, readout()); });
        }) {
    for (const std::string& name : perturb::split_layers(context_->options.perturb))
      layers_.emplace_back(&*context_->layer_names.insert(name).first, perturb::find_layer(name));
  }

  intercept::Interest interest_in(const intercept::Operator& op) override {
    std::optional<Skip> skip = context_->step_skip();
    if (context_->step_is_selected()) {
      // Inputs that wait for a vjp must be kept from whatever writes.
      const bool has_saved = context_->checks(Stage::kBackward) && context_->is_engaged();
      if ((op.writes && has_saved) || op.skip == Skip::kCollective || collectives_.need(op))
        return intercept::Interest::kCall;
      skip = op.skip || has_saved ? op.skip : context_->excludes(op);
    }
    if (!skip) return intercept::Interest::kCall;
    ledger_.skipped(*skip);
    return intercept::Interest::kNone;
  }

  void on_call(Call& call) override {
    collectives_.before_use(call);
    if (call.op().skip == Skip::kCollective) {
      ledger_.skipped(Skip::kCollective);
      return collectives_.proceed(call);
    }
    if (Subclasses::pass_on(call, *this, *context_->host, ledger_)) return;

    const std::string& name = *call.op().name;
    Pending pending;
    const bool began = attempt(ledger_, name, [&] { pending.skip = begin(call, pending); });
    if (!began || pending.skip || !pending.replay) {
      if (pending.skip) ledger_.skipped(*pending.skip);
      call.proceed();
      return;
    }
    Replay& replay = *pending.replay;
    proceed_or_count(call, ledger_, pending.side_effects.get());
    attempt(ledger_, name, [&] {
      const intercept::Aside aside;
      if (const std::optional<Skip> reason = end(call, replay, pending)) ledger_.skipped(*reason);
    });
  }

  void end_step() override {
    saver_.end_step();
    collectives_.end_step();
    context_->agenda.settle();
    handler_->end_step();
  }

 private:
  struct Pending {
    std::optional<Skip> skip;
    Label label;
    std::optional<Skip> skip_now;         // why only the vjp is wanted
    std::optional<Label> backward_label;  // if the vjp is wanted
    std::uint64_t first_node = 0;
    std::optional<Replay> replay;
    std::unique_ptr<intercept::SideEffects> side_effects;
  };

  /// Preheat decides by what it measures, call by call.
  compare::Readout* readout() {
    return context_->options.handler == "preheat" ? nullptr : context_->agenda.readout();
  }

  /// Each layer's trial counts in coverage by itself.
  void sweep(const Label& label, const Replay& replay, std::span<const at::Tensor> cotangents,
             const auto& trial_under) {
    for (const auto& entry : layers_) {
      attempt(ledger_, *label.op, [&] {
        std::optional<handlers::Trial> trial = trial_under(*entry.second);
        if (!trial) return ledger_.skipped(Skip::kNothingToPerturb);
        trial->label.layer = *entry.first;
        trial->record = [&](const Label& located) {
          return context_->reproducers.record(located, replay, cotangents);
        };
        handler_->handle(*trial);
      });
    }
  }

  /// Decides what is wanted of the call.
  void choose(const intercept::Operator& op, Pending& pending) {
    Label& label = pending.label;
    label = context_->label(op);
    const bool backward = context_->checks(Stage::kBackward);
    if (backward && label.stage == Stage::kForward) {
      label.place = context_->locator.here();
      context_->locator.claim_nodes(label, op);  // this may be the first call in a custom Function
    }
    if (!context_->checks(label.stage)) {
      pending.skip_now = Skip::kOtherStage;
    } else if (const auto node = intercept::running_node();
               label.stage == Stage::kBackward && node && !node->is_custom && !Subclasses::are_entered()) {
      pending.skip_now = Skip::kWithinVjp;
    } else {
      pending.skip_now = context_->excludes(label);
    }
    if (pending.skip_now != Skip::kWithinVjp) ledger_.called(label);
    if (backward && label.stage == Stage::kForward && c10::GradMode::is_enabled() && !op.custom) {
      Label later = label;
      later.stage = Stage::kBackward;
      if (!context_->excludes(later)) pending.backward_label = std::move(later);
    }
  }

  std::optional<Skip> begin(const Call& call, Pending& pending) {
    const intercept::Operator& op = call.op();
    if (op.writes && context_->checks(Stage::kBackward)) {
      const intercept::Aside aside;
      saver_.before_write(call);
    }
    if (op.skip) return op.skip;
    choose(op, pending);
    if (pending.skip_now && !pending.backward_label) return pending.skip_now;

    Replay& replay = pending.replay.emplace(call);
    context_->agenda.note(replay.device());
    if (replay.obstacle()) return replay.obstacle();
    if (!replay.records_graph()) pending.backward_label.reset();
    if (pending.skip_now && !pending.backward_label) return pending.skip_now;
    if (perturb::precision_of_call(replay, {}) == nullptr && !op.custom) return Skip::kNotFloating;
    if (op.custom) pending.side_effects = std::make_unique<intercept::SideEffects>(call);
    if (op.writes || op.draws) {
      const intercept::Aside aside;
      replay.prepare(/*keep_operands=*/true);
    }
    pending.first_node = intercept::next_node().sequence;
    return std::nullopt;
  }

  std::optional<Skip> end(const Call& call, Replay& replay, Pending& pending) {
    const std::vector<at::Tensor> results = replay.finish(call);
    if (replay.obstacle()) return replay.obstacle();
    if (pending.side_effects && pending.side_effects->found()) return pending.side_effects->found();
    if (std::ranges::none_of(results, [&](const at::Tensor& each) { return replay.is_new(each); }))
      return Skip::kView;
    const auto is_measurable = [&](const at::Tensor& each) {
      return replay.is_new(each) && each.is_floating_point();
    };
    if (std::ranges::none_of(results, is_measurable)) return Skip::kNotFloating;

    if (pending.backward_label) {
      grad::SavedCall saved{.label = *pending.backward_label,
                            .replay = replay,
                            .precision = perturb::precision_of_call(replay, results)};
      if (!saver_.save(std::move(saved), results, pending.first_node)) ledger_.skipped(Skip::kNoDerivative);
    }
    if (!pending.skip_now) {
      sweep(pending.label, replay, {}, [&](const Layer& layer) {
        return forward_trial(pending.label, replay, results, layer, readout());
      });
    }
    return pending.skip_now;
  }

  std::shared_ptr<Context> context_;
  Ledger& ledger_;
  std::vector<std::pair<const std::string*, std::shared_ptr<const Layer>>> layers_;
  std::unique_ptr<handlers::Handler> handler_;
  grad::Saver saver_;
  ReductionJudge judge_{
      .exclusively = [](const auto& work) { work(); },
      .flag =
          [this](Label label, const auto& /*op*/, const auto& /*precision*/, const Verdict& verdict) {
            label.layer = *layers_.front().first;
            ledger_.flag(label, {&verdict, 1});
          }};
  Collectives collectives_{
      ledger_, [this](const auto& transfer) { return watch_reduction(*context_, transfer, judge_); }};
};

}  // namespace

std::shared_ptr<Checker> make_one_operator_checker(std::shared_ptr<Context> context) {
  return std::make_shared<OneOperator>(std::move(context));
}

}  // namespace freebench
