#include "grad/vjp.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "intercept/tensors.h"

namespace freebench::grad {
namespace {

/// Such as "weight", or "tensors[1]" within a list.
std::string operand_name(const intercept::Replay& replay, std::size_t operand) {
  const auto operands = replay.operands();
  const Argument* argument = operands[operand].argument;
  if (std::ranges::count(operands, argument, &intercept::Operand::argument) == 1) return argument->name;
  const auto position = std::ranges::count(operands.first(operand), argument, &intercept::Operand::argument);
  return argument->name + '[' + std::to_string(position) + ']';
}

}  // namespace

std::vector<at::Tensor> vjp(const intercept::Replay& replay, const perturb::AlteredCall& altered,
                            std::span<const at::Tensor> cotangents) {
  intercept::Variation variation = altered.variation;
  variation.with_graph = true;
  return vjp(replay, altered.tensors, cotangents,
             [&](auto tensors) { return replay.run(tensors, variation); });
}

std::vector<at::Tensor> vjp(const intercept::Replay& replay, std::vector<at::Tensor> tensors,
                            std::span<const at::Tensor> cotangents,
                            c10::function_ref<std::vector<at::Tensor>(std::span<const at::Tensor>)> formula) {
  std::vector<at::Tensor> leaves;
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const intercept::Operand& operand = replay.operands()[i];
    if (!operand.required_grad) continue;
    const c10::AutoGradMode recording(true);
    leaves.push_back(tensors[i].variable_data().set_requires_grad(true));
    positions.push_back(i);
    tensors[i] = operand.is_written() ? leaves.back().clone() : leaves.back();  // a leaf may not be written
  }
  const std::vector<at::Tensor> results = formula(tensors);
  if (results.size() != cotangents.size()) throw Skipped{Skip::kOtherShape};

  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> weights;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!cotangents[i].defined() || !results[i].requires_grad()) continue;
    if (results[i].sizes() != cotangents[i].sizes()) throw Skipped{Skip::kOtherShape};
    outputs.push_back(results[i]);
    weights.push_back(cotangents[i].to(results[i].device(), results[i].scalar_type()));
  }
  if (outputs.empty()) throw Skipped{Skip::kNoDerivative};

  std::vector<at::Tensor> found;
  try {
    found = torch::autograd::grad(outputs, leaves, weights, /*retain_graph=*/false, /*create_graph=*/false,
                                  /*allow_unused=*/true);
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    if (message.find("no autograd formula") != std::string_view::npos) throw Skipped{Skip::kNoDerivative};
    if (message.find("not implemented") == std::string_view::npos) throw;
    throw Skipped{message.find("derivative") != std::string_view::npos ? Skip::kNoDerivative
                                                                       : Skip::kNoKernel};
  }
  std::vector<at::Tensor> gradients(tensors.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!found[i].defined()) continue;
    if (const std::optional<Skip> reason = intercept::skip_reason(found[i])) throw Skipped{*reason};
    gradients[positions[i]] = std::move(found[i]);
  }
  return gradients;
}

void rerun_vjp(perturb::CheckedCall& checked, const perturb::RegisteredLayer& layer,
               compare::DeferredQueue& queue) {
  const intercept::Replay& replay = *checked.replay;
  const perturb::AlteredCall altered = perturb::alter(checked, layer, queue);
  perturb::AlteredCall unaltered;
  for (const intercept::Operand& operand : replay.operands())
    unaltered.tensors.push_back(operand.is_written() ? intercept::copy_of(operand.tensor) : operand.tensor);
  std::vector<at::Tensor> actual = vjp(replay, unaltered, checked.cotangents);
  std::vector<at::Tensor> again = vjp(replay, altered, checked.cotangents);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i].defined() && again[i].defined())
      checked.pairs.push_back({.actual = std::move(actual[i]),
                               .reference = std::move(again[i]),
                               .index = i,
                               .input = operand_name(replay, i)});
  }
  if (checked.pairs.empty()) throw Skipped{Skip::kNoDerivative};
}

}  // namespace freebench::grad
