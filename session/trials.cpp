#include "session/trials.h"

#include <algorithm>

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

}  // namespace

bool is_new(const at::Tensor& result, const intercept::Replay& replay) {
  return result.defined() && std::ranges::none_of(replay.operands(), [&](const intercept::Operand& operand) {
           return intercept::storage_of(operand.tensor) == intercept::storage_of(result);
         });
}

std::optional<Trial> forward_trial(const Label& label, const intercept::Replay& replay,
                                   std::span<const at::Tensor> results, const Layer& layer) {
  Trial trial{.label = label,
              .expectation = layer.expectation(),
              .precision = perturb::precision_of_call(replay, results)};
  const std::optional<perturb::Plan> plan = perturb::plan(replay, layer, *trial.precision);
  if (!plan) return std::nullopt;

  std::vector<at::Tensor> again = replay.run(plan->tensors, plan->variation);
  if (again.size() != results.size()) throw Skipped{Skip::kOtherShape};
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!is_new(results[i], replay) || !again[i].defined()) continue;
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
                                    const Layer& layer) {
  static const std::shared_ptr<const Layer> unaltered = perturb::no_change();
  const intercept::Replay& replay = call.replay;
  const std::optional<perturb::Plan> plan = perturb::plan(replay, layer, *call.precision);
  if (!plan) return std::nullopt;

  std::vector<at::Tensor> actual =
      grad::vjp(replay, unless_idle(perturb::plan(replay, *unaltered, *call.precision)), cotangents);
  std::vector<at::Tensor> again = grad::vjp(replay, *plan, cotangents);
  Trial trial{.label = call.label, .expectation = layer.expectation(), .precision = call.precision};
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
