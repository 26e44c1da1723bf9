#include "session/trials.h"

#include <algorithm>

#include "compare/tolerance.h"
#include "grad/vjp.h"
#include "intercept/tensors.h"
#include "perturb/layers.h"
#include "perturb/plan.h"

namespace freebench {
namespace {

using handlers::Trial;

template <class T>
T unless_idle(std::optional<T> value) {
  if (!value) throw Skipped{Skip::kNothingToPerturb};
  return std::move(*value);
}

/// Fills in what the calibrated criterion needs to know of the operator and the plan.
void describe(Trial& trial, const intercept::Replay& replay, const perturb::Plan& plan) {
  trial.is_sum = replay.op().is(intercept::Family::kSums) || trial.label.stage == Stage::kBackward;
  trial.is_listwise = replay.op().is(intercept::Family::kListwise);
  trial.changes = plan.changes;
}

}  // namespace

std::optional<Trial> forward_trial(const Label& label, const intercept::Replay& replay,
                                   std::span<const at::Tensor> results, const Layer& layer,
                                   compare::Readout* readout) {
  Trial trial{.label = label,
              .expectation = layer.expectation(),
              .precision = perturb::precision_of_call(replay, results)};
  const std::optional<perturb::Plan> plan = perturb::plan(replay, layer, *trial.precision, readout);
  if (!plan) return std::nullopt;

  describe(trial, replay, *plan);
  std::vector<at::Tensor> again = replay.run(plan->tensors, plan->variation);
  if (again.size() != results.size()) throw Skipped{Skip::kOtherShape};
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!replay.is_new(results[i]) || !again[i].defined()) continue;
    const bool fits = results[i].sizes() == again[i].sizes();
    if (results[i].is_floating_point()) {
      if (!fits) throw Skipped{Skip::kOtherShape};
      trial.pairs.push_back({.actual = results[i], .reference = std::move(again[i]), .index = i});
    } else if (fits && results[i].scalar_type() == at::kLong) {
      trial.decisions.push_back({.actual = results[i], .reference = std::move(again[i]), .index = i});
    }
  }
  trial.against_cpu = [&, results] {
    return unless_idle(forward_trial(label, replay, results, *perturb::to_cpu()));
  };
  return trial;
}

std::optional<Trial> backward_trial(const grad::SavedCall& call, std::span<const at::Tensor> cotangents,
                                    const Layer& layer, compare::Readout* readout) {
  static const std::shared_ptr<const Layer> unaltered = perturb::no_change();
  const intercept::Replay& replay = call.replay;
  const std::optional<perturb::Plan> plan = perturb::plan(replay, layer, *call.precision, readout);
  if (!plan) return std::nullopt;

  Trial trial{.label = call.label, .expectation = layer.expectation(), .precision = call.precision};
  describe(trial, replay, *plan);
  std::vector<at::Tensor> actual =
      grad::vjp(replay, unless_idle(perturb::plan(replay, *unaltered, *call.precision)), cotangents);
  std::vector<at::Tensor> again = grad::vjp(replay, *plan, cotangents);

  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!actual[i].defined() || !again[i].defined()) continue;
    trial.pairs.push_back({.actual = std::move(actual[i]),
                           .reference = std::move(again[i]),
                           .index = i,
                           .input = grad::operand_name(replay, i)});
  }
  if (trial.pairs.empty()) throw Skipped{Skip::kNoDerivative};
  trial.against_cpu = [&, cotangents] {
    return unless_idle(backward_trial(call, cotangents, *perturb::to_cpu()));
  };
  return trial;
}

}  // namespace freebench
