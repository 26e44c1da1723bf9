// Runs each call again by itself, once under each layer.

#include "common/patterns.h"
#include "perturb/altered_call.h"
#include "perturb/runner.h"

namespace freebench::perturb {
namespace {

bool rerun_forward(Trial& trial, const Layer& layer, compare::Readout* readout) {
  const std::optional<AlteredCall> altered = alter(trial, layer, readout);
  if (!altered) return false;
  const std::vector<at::Tensor>& results = trial.results;
  std::vector<at::Tensor> again = trial.replay->run(altered->tensors, altered->variation);
  if (again.size() != results.size()) throw Skipped{Skip::kOtherShape};
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!trial.replay->is_new(results[i]) || !again[i].defined()) continue;
    const bool fits = results[i].sizes() == again[i].sizes();
    if (results[i].is_floating_point()) {
      if (!fits) throw Skipped{Skip::kOtherShape};
      trial.pairs.push_back({.actual = results[i], .reference = std::move(again[i]), .index = i});
    } else if (fits && results[i].scalar_type() == at::kLong) {
      trial.others.push_back({results[i], std::move(again[i]), i, ResultPair::Sort::kChoices});
    }
  }
  return true;
}

class OneOperator final : public Runner {
 public:
  explicit OneOperator(const RunnerContext& context) : context_(context) {
    for (const std::string& name : split_layers(context.options.perturb)) layers_.push_back(find_layer(name));
  }

  std::optional<Skip> prepare(Trial& trial) override {
    intercept::Replay& replay = *trial.replay;
    context_.queue.note(replay.device());
    if (precision_of_call(replay, {}) == nullptr && !replay.op().custom) return Skip::kNotFloating;
    if (!replay.records_graph()) replay.keep_only_rows([](const at::Tensor& /*indices*/) { return true; });
    replay.prepare(/*keep_operands=*/true);
    trial.rerun = rerun_forward;
    trial.may_substitute = trial.label.stage == Stage::kForward;
    return std::nullopt;
  }

  std::optional<Skip> rejects(const Trial& trial) override {
    std::optional<Skip> reason = Skip::kView;
    for (const at::Tensor& result : trial.results) {
      if (!trial.replay->is_new(result)) continue;
      if (result.is_floating_point()) return std::nullopt;
      reason = Skip::kNotFloating;
    }
    return reason;
  }

  /// Each layer's run counts in coverage by itself.
  void run(Trial& trial, c10::function_ref<void()> handle) override {
    if (trial.precision == nullptr) trial.precision = precision_of_call(*trial.replay, trial.results);
    for (const RegisteredLayer& each : layers_) {
      attempt(context_.counter, *trial.label.op, [&] {
        trial.label.layer = each.name;
        if (trial.rerun(trial, *each.layer,
                        context_.handler.learns_ratio ? nullptr : context_.queue.readout()))
          return handle();
        context_.counter.skipped(Skip::kNothingToPerturb);
      });
    }
  }

 private:
  RunnerContext context_;
  std::vector<RegisteredLayer> layers_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const RunnerContext& context) {
  if (!context.handler.runs_again) return std::make_unique<Runner>();
  const std::shared_ptr<const Layer> first = find_layer(split_layers(context.options.perturb).front()).layer;
  if (const auto* carrying = dynamic_cast<const CarryingLayer*>(first.get())) return carrying->start(context);
  return std::make_unique<OneOperator>(context);
}

}  // namespace freebench::perturb
