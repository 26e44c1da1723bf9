#include "grad/formulas.h"

#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>

namespace freebench::grad {
namespace {

at::Tensor tracked(const at::Tensor& input) {
  return input.requires_grad() ? input : input.detach().requires_grad_();
}

std::vector<at::Tensor> pull_back(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                                  const at::Tensor& cotangent) {
  return torch::autograd::grad({output}, inputs, {cotangent}, /*retain_graph=*/true, /*create_graph=*/true);
}

/// (gradient, input)
template <at::Tensor (*kForward)(const at::Tensor&)>
std::vector<at::Tensor> activation(const intercept::Replay& /*replay*/, std::span<const at::Tensor> given) {
  const at::Tensor input = tracked(given[1]);
  return pull_back(kForward(input), {input}, given[0]);
}

/// Its slope is constant between the kinks.
std::vector<at::Tensor> hardsigmoid(const intercept::Replay& /*replay*/, std::span<const at::Tensor> given) {
  return {given[0].mul(given[1].abs().lt(3)).div(6)};
}

/// (gradient, query, key, value, output, log-sum-exp, dropout, is_causal, mask?, scale?)
std::vector<at::Tensor> attention(const intercept::Replay& replay, std::span<const at::Tensor> given) {
  const std::vector inputs{tracked(given[1]), tracked(given[2]), tracked(given[3])};
  const at::Tensor output = std::get<0>(at::_scaled_dot_product_attention_math(
      inputs[0], inputs[1], inputs[2], given.size() > 6 ? std::optional(given[6]) : std::nullopt, 0,
      replay.arguments()[7].toBool(), std::nullopt, replay.arguments()[9].toOptional<double>(),
      /*enable_gqa=*/inputs[0].size(1) != inputs[1].size(1)));
  return pull_back(output, inputs, given[0]);
}

/// (gradient, input, mean, 1 / deviation, weight?, batch, channels, pixels, groups)
std::vector<at::Tensor> group_norm(const intercept::Replay& replay, std::span<const at::Tensor> given) {
  const at::Tensor input = tracked(given[1]);
  const std::int64_t batch = input.size(0);
  const at::Tensor grouped = input.reshape({batch, replay.arguments()[8].toInt(), -1});
  const at::Tensor centred = grouped.sub(grouped.mean(2, /*keepdim=*/true));
  const at::Tensor variance = centred.square().mean(2, /*keepdim=*/true);
  const at::Tensor eps = given[3].reshape_as(variance).pow(-2).sub(variance).detach();
  const at::Tensor normal = centred.mul(variance.add(eps).rsqrt()).reshape({batch, input.size(1), -1});
  const at::Tensor cotangent = given[0].reshape_as(normal);
  const at::Tensor output = given.size() > 4 ? normal.mul(given[4].unsqueeze(1)) : normal;
  return {pull_back(output, {input}, cotangent)[0], cotangent.mul(normal).sum(at::IntArrayRef{0, 2}),
          cotangent.sum(at::IntArrayRef{0, 2})};
}

}  // namespace

Formula formula_for(const Operator& op) {
  static const std::map<std::string_view, Formula> formulas{
      {"aten.silu_backward", activation<at::silu>},
      {"aten.mish_backward", activation<at::mish>},
      {"aten.hardsigmoid_backward", hardsigmoid},
      {"aten._scaled_dot_product_flash_attention_for_cpu_backward", attention},
      {"aten.native_group_norm_backward", group_norm},
  };
  const auto found = formulas.find(*op.name);
  return found == formulas.end() ? nullptr : found->second;
}

}  // namespace freebench::grad
