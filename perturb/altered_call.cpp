#include "perturb/altered_call.h"

#include <c10/util/ScopeExit.h>

#include "intercept/tensors.h"

namespace freebench::perturb {
namespace {

using intercept::Operand;

bool is_floating_input(const Operand& operand) {
  return operand.is_input() && intercept::is_floating(operand.tensor);
}

bool perturb_privately(const Layer& layer, Rerun& rerun, at::Device device) {
  if (!layer.draws()) return layer.perturb(rerun);
  const intercept::GeneratorStates states(device, /*with_cpu=*/true);
  const auto at_end = c10::make_scope_exit([&] { states.undo_seeding(); });
  const intercept::PrivateDrawsGuard draws(states, /*from_states=*/false);
  return layer.perturb(rerun);
}

bool apply(const RegisteredLayer& registered, Rerun& rerun, compare::Readout* readout, CheckedCall& checked) {
  const Layer& layer = *registered.layer;
  if (registered.first_input != nullptr) {
    std::optional<Altered> altered = registered.first_input->alter(rerun, readout);
    if (altered) checked.changes.push_back(std::move(*altered));
    return altered.has_value();
  }
  const std::vector<at::Tensor> before =
      layer.expectation() == Expectation::kNearby ? rerun.inputs : std::vector<at::Tensor>();
  if (!perturb_privately(layer, rerun, checked.replay->device())) return false;
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (!rerun.inputs.at(i).is_same(before[i]))
      checked.changes.push_back({.change = compare::measure(rerun.inputs[i], before[i], {}, readout)});
  }
  return true;
}

}  // namespace

AlteredCall alter(CheckedCall& checked, const RegisteredLayer& layer, compare::DeferredQueue& queue) {
  const intercept::Replay& replay = *checked.replay;
  checked.label.layer = layer.name;
  checked.expectation = layer.layer->expectation();
  checked.is_autocast = replay.autocast().has_value();
  checked.adds_in_any_order = replay.adds_in_any_order();
  checked.pairs.clear();
  checked.others.clear();
  checked.changes.clear();
  Rerun rerun{.precision = compare::dtype_of(*checked.precision)};
  for (const Operand& operand : replay.operands()) {
    if (is_floating_input(operand)) rerun.inputs.push_back(operand.tensor);
  }

  if (!apply(layer, rerun, queue.readout(), checked)) throw Skipped{Skip::kNothingToPerturb};

  AlteredCall altered{
      .variation = {.widen_to = rerun.widen_to, .on_cpu = rerun.on_cpu, .results = checked.results}};
  altered.tensors.reserve(replay.operands().size());
  std::size_t next = 0;
  for (const Operand& operand : replay.operands()) {
    at::Tensor tensor = is_floating_input(operand) ? rerun.inputs.at(next++) : operand.tensor;
    if (rerun.on_cpu) tensor = tensor.cpu();
    if (rerun.widen_to && intercept::is_floating(tensor) &&
        tensor.itemsize() < c10::elementSize(*rerun.widen_to)) {
      tensor = tensor.to(*rerun.widen_to);
    }
    if (operand.is_written() && tensor.is_alias_of(operand.tensor)) tensor = intercept::copy_of(tensor);
    altered.tensors.push_back(std::move(tensor));
  }
  return altered;
}

void rerun_forward(CheckedCall& checked, const RegisteredLayer& layer, compare::DeferredQueue& queue) {
  const AlteredCall altered = alter(checked, layer, queue);
  const std::vector<at::Tensor>& results = checked.results;
  std::vector<at::Tensor> again = checked.replay->run(altered.tensors, altered.variation);
  if (again.size() != results.size()) throw Skipped{Skip::kOtherShape};
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!checked.replay->is_new(results[i]) || !again[i].defined()) continue;
    const bool fits = results[i].sizes() == again[i].sizes();
    if (results[i].is_floating_point()) {
      if (!fits) throw Skipped{Skip::kOtherShape};
      checked.pairs.push_back({.actual = results[i], .reference = std::move(again[i]), .index = i});
    } else if (fits && results[i].scalar_type() == at::kLong) {
      checked.others.push_back({results[i], std::move(again[i]), i, ResultPair::Sort::kChoices});
    }
  }
}

const Precision* precision_of_call(const intercept::Replay& replay, std::span<const at::Tensor> results) {
  const Precision* precision = replay.hidden_precision();
  const auto include = [&](const at::Tensor& tensor) {
    precision = coarser(precision, compare::find_precision(tensor.scalar_type()));
  };
  for (const Operand& operand : replay.operands()) {
    if (is_floating_input(operand)) include(operand.tensor);
  }
  for (const at::Tensor& result : results) {
    if (result.defined()) include(result);
  }
  return precision;
}

}  // namespace freebench::perturb
