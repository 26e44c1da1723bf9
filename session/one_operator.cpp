#include <algorithm>

#include "handlers/handler.h"
#include "handlers/trial.h"
#include "intercept/aside.h"
#include "intercept/side_effects.h"
#include "intercept/tensors.h"
#include "perturb/layers.h"
#include "perturb/plan.h"
#include "report/attempt.h"
#include "session/checker.h"

namespace freebench {
namespace {

using intercept::Call;
using intercept::Operand;
using intercept::Replay;

/// Whether a result is only an argument again, as from `to` when it has nothing to do.
bool is_argument_again(const at::Tensor& result, const Replay& replay) {
  return std::ranges::any_of(replay.operands(), [&](const Operand& operand) {
    return intercept::storage_of(operand.tensor) == intercept::storage_of(result);
  });
}

class OneOperator final : public Checker {
 public:
  explicit OneOperator(std::shared_ptr<Context> context)
      : context_(std::move(context)),
        ledger_(context_->ledger),
        layer_(perturb::find_layer(context_->options.perturb)),
        handler_(handlers::make_handler(context_->options, ledger_)) {}

  void on_call(Call& call) override {
    const std::string& name = *call.op().name;
    std::optional<Skip> skip = context_->step_is_selected() ? call.op().skip : Skip::kFiltered;
    Pending pending;
    if (skip || !attempt(ledger_, name, [&] { skip = begin(call, pending); }) || skip) {
      if (skip) ledger_.skipped(*skip);
      call.proceed();
      return;
    }
    proceed_or_count(call, ledger_, pending.side_effects.get());
    attempt(ledger_, name, [&] {
      const intercept::Aside aside;
      if (const std::optional<Skip> reason = end(call, pending)) ledger_.skipped(*reason);
    });
  }

 private:
  struct Pending {
    Label label;
    std::unique_ptr<Replay> replay;
    std::unique_ptr<intercept::SideEffects> side_effects;
  };

  std::optional<Skip> begin(const Call& call, Pending& pending) {
    const intercept::Operator& op = call.op();
    pending.label = context_->label(op);
    if (!context_->checks(pending.label.stage)) return Skip::kOtherStage;
    if (!context_->selects(pending.label)) return Skip::kFiltered;
    pending.replay = std::make_unique<Replay>(call);
    Replay& replay = *pending.replay;
    if (replay.obstacle()) return replay.obstacle();
    if (perturb::precision_of_call(replay, {}) == nullptr && !op.custom) return Skip::kNotFloating;
    if (op.custom) pending.side_effects = std::make_unique<intercept::SideEffects>(call);
    if (op.writes || op.draws) {
      const intercept::Aside aside;
      replay.prepare(/*keep_operands=*/true);
    }
    return std::nullopt;
  }

  std::optional<Skip> end(const Call& call, const Pending& pending) {
    Replay& replay = *pending.replay;
    const std::vector<at::Tensor> results = replay.finish(call);
    if (replay.obstacle()) return replay.obstacle();
    if (pending.side_effects && pending.side_effects->found()) return pending.side_effects->found();

    const auto is_new = [&](const at::Tensor& result) {
      return result.defined() && !is_argument_again(result, replay);
    };
    if (std::ranges::none_of(results, is_new)) return Skip::kView;
    if (std::ranges::none_of(
            results, [&](const at::Tensor& each) { return is_new(each) && each.is_floating_point(); })) {
      return Skip::kNotFloating;
    }
    handlers::Trial trial{.label = pending.label,
                          .expectation = layer_->expectation(),
                          .precision = perturb::precision_of_call(replay, results)};
    const std::optional<perturb::Plan> plan = perturb::plan(replay, *layer_, *trial.precision);
    if (!plan) return Skip::kNothingToPerturb;

    std::vector<at::Tensor> again = replay.run(plan->tensors, plan->variation);
    if (again.size() != results.size()) return Skip::kOtherShape;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!is_new(results[i]) || !again[i].defined()) continue;
      const bool fits = results[i].sizes() == again[i].sizes();
      if (results[i].is_floating_point()) {
        if (!fits) return Skip::kOtherShape;
        trial.pairs.push_back({.actual = results[i], .reference = std::move(again[i]), .index = i});
      } else if (fits && results[i].scalar_type() == at::kLong) {
        trial.decisions.push_back({.actual = results[i], .reference = std::move(again[i]), .index = i});
      }
    }
    handler_->handle(trial);
    return std::nullopt;
  }

  std::shared_ptr<Context> context_;
  Ledger& ledger_;
  std::shared_ptr<const Layer> layer_;
  std::unique_ptr<handlers::Handler> handler_;
};

}  // namespace

std::shared_ptr<Checker> make_one_operator_checker(std::shared_ptr<Context> context) {
  return std::make_shared<OneOperator>(std::move(context));
}

}  // namespace freebench
