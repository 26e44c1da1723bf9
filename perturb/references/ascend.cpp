// The references of torch_npu's fused operators, but for attention. Arguments are taken by position, since
// their names differ between its versions.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/mish_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "common/skip.h"
#include "intercept/references.h"

namespace freebench::perturb::ascend {
namespace {

using Results = std::vector<c10::IValue>;

const at::Tensor& tensor(const ReferenceCall& call, std::size_t index) {
  return call.arguments[index].toTensor();
}

std::optional<at::Tensor> maybe(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? std::optional(value.toTensor()) : std::nullopt;
}

double number(const ReferenceCall& call, const char* name) { return call[name].toScalar().toDouble(); }
bool flag(const ReferenceCall& call, const char* name) {
  return call[name].toOptional<bool>().value_or(false);
}

/// Moves the two moments, and returns them after the weight.
std::array<at::Tensor, 3> with_new_moments(const ReferenceCall& call, const at::Tensor& gradient) {
  if (!call["var"].isTensor()) throw Skipped{Skip::kNoKernel};  // the device refuses that overload too
  const at::Tensor first = call["m"].toTensor();
  const at::Tensor second = call["v"].toTensor();
  first.lerp_(gradient.to(first.dtype()), 1 - number(call, "beta1"));
  second.lerp_(gradient.square().to(second.dtype()), 1 - number(call, "beta2"));
  return {call["var"].toTensor(), first, second};
}

Results adam(const ReferenceCall& call) {
  const at::Tensor gradient = call["grad"].toTensor();
  const auto [weight, first, second] = with_new_moments(call, gradient);
  const double rate =
      number(call, "lr") * std::sqrt(1 - number(call, "beta2_power")) / (1 - number(call, "beta1_power"));
  const at::Tensor direction =
      flag(call, "use_nesterov") ? first.lerp(gradient.to(first.dtype()), 1 - number(call, "beta1")) : first;
  weight.addcdiv_(direction, second.sqrt().add(number(call, "epsilon")), -rate);
  return {weight, first, second};
}

/// Its powers of the betas are those of the step before.
Results adam_w(const ReferenceCall& call) {
  const at::Tensor gradient = call["grad"].toTensor();
  const auto [weight, first, second] =
      with_new_moments(call, flag(call, "maximize") ? gradient.neg() : gradient);
  const at::Tensor spread = flag(call, "amsgrad") ? second.maximum(call["max_grad_norm"].toTensor()) : second;
  const double rate = number(call, "lr");
  const double of_first = 1 - (number(call, "beta1_power") * number(call, "beta1"));
  const double of_second = 1 - (number(call, "beta2_power") * number(call, "beta2"));
  weight.mul_(1 - (rate * number(call, "weight_decay")));
  weight.addcdiv_(first, spread.div(of_second).sqrt().add(number(call, "epsilon")), -rate / of_first);
  return {weight, first, second};
}

Results confusion_transpose(const ReferenceCall& call) {
  const std::vector order = call.arguments[1].toIntVector();
  const std::vector shape = call.arguments[2].toIntVector();
  const at::Tensor& x = tensor(call, 0);
  return {(call.arguments[3].toBool() ? x.permute(order).reshape(shape) : x.reshape(shape).permute(order))
              .clone(at::MemoryFormat::Contiguous)};
}

/// It is given the input's shape, and the opposite of forward's flag.
Results confusion_transpose_backward(const ReferenceCall& call) {
  const std::vector order = call.arguments[1].toIntVector();
  const std::vector shape = call.arguments[2].toIntVector();
  const bool transposes_first = call.arguments[3].toBool();
  std::vector<std::int64_t> back(order.size());
  std::vector<std::int64_t> permuted;
  for (std::size_t i = 0; i < order.size(); ++i) {
    back.at(order[i]) = static_cast<std::int64_t>(i);
    if (!transposes_first) permuted.push_back(shape.at(order[i]));
  }
  const at::Tensor& gradient = tensor(call, 0);
  return {
      (transposes_first ? gradient.permute(back).reshape(shape) : gradient.reshape(permuted).permute(back))
          .clone(at::MemoryFormat::Contiguous)};
}

constexpr double kGeluSlope = 1.702;

Results fast_gelu(const ReferenceCall& call) {
  return {tensor(call, 0).mul(kGeluSlope).sigmoid().mul(tensor(call, 0))};
}

/// Of x sigmoid(x).
at::Tensor silu_slope(const at::Tensor& x) { return x.sigmoid().mul(x.mul(x.neg().sigmoid()).add(1)); }

Results fast_gelu_backward(const ReferenceCall& call) {
  return {tensor(call, 0).mul(silu_slope(tensor(call, 1).mul(kGeluSlope)))};
}

Results layer_norm(const ReferenceCall& call) {
  return {at::layer_norm(tensor(call, 0), call.arguments[1].toIntVector(), maybe(call.arguments[2]),
                         maybe(call.arguments[3]), call.arguments[4].toDouble())};
}

Results linear(const ReferenceCall& call) {
  return {at::linear(tensor(call, 0), tensor(call, 1), maybe(call.arguments[2]))};
}

Results linear_backward(const ReferenceCall& call) {
  return {tensor(call, 0).mm(tensor(call, 2)), tensor(call, 0).t().mm(tensor(call, 1))};
}

/// Over as many of the last dimensions as the gain has.
at::Tensor mean_like(const at::Tensor& x, const at::Tensor& gain) {
  std::vector<std::int64_t> last(gain.dim());
  std::iota(last.begin(), last.end(), -gain.dim());
  return x.mean(last, /*keepdim=*/true);
}

Results rms_norm(const ReferenceCall& call) {
  const at::Tensor& x = tensor(call, 0);
  const at::Tensor scale = mean_like(x.square(), tensor(call, 1)).add(call.arguments[2].toDouble()).rsqrt();
  return {x.mul(scale).mul(tensor(call, 1)), scale};
}

Results rms_norm_backward(const ReferenceCall& call) {
  const at::Tensor& gain = tensor(call, 2);
  const at::Tensor normed = tensor(call, 1).mul(tensor(call, 3));
  const at::Tensor of_normed = tensor(call, 0).mul(gain);
  return {of_normed.sub(normed.mul(mean_like(of_normed.mul(normed), gain))).mul(tensor(call, 3)),
          tensor(call, 0).mul(normed).sum_to_size(gain.sizes())};
}

/// Each pair of features, by a quarter turn.
at::Tensor turned(const ReferenceCall& call, const at::Tensor& x) {
  if (const auto matrix = maybe(call["rotate"])) return x.matmul(*matrix);
  const c10::IValue mode = call["rotary_mode"];
  const bool is_interleaved = mode.isString() && mode.toStringRef() == "interleave";
  const std::int64_t dim = is_interleaved ? -1 : -2;
  const auto halves = (is_interleaved ? x.unflatten(-1, {-1, 2}) : x.unflatten(-1, {2, -1})).unbind(dim);
  return at::stack({halves[1].neg(), halves[0]}, dim).flatten(-2);
}

Results rotary_mul(const ReferenceCall& call) {
  return {tensor(call, 0).mul(tensor(call, 1)).add(turned(call, tensor(call, 0)).mul(tensor(call, 2)))};
}

Results rotary_mul_backward(const ReferenceCall& call) {
  const at::Tensor& gradient = tensor(call, 0);
  const at::Tensor& cosines = tensor(call, 2);
  const at::Tensor& sines = tensor(call, 3);
  return {gradient.mul(cosines).sub(turned(call, gradient.mul(sines))),
          gradient.mul(tensor(call, 1)).sum_to_size(cosines.sizes()),
          gradient.mul(turned(call, tensor(call, 1))).sum_to_size(sines.sizes())};
}

at::Tensor softmax_mask(const ReferenceCall& call) {
  const at::Tensor mask = call["mask"].toTensor().to(at::kBool);
  return flag(call, "fixed_triu_mask")
             ? mask.new_ones(tensor(call, 0).sizes().slice(tensor(call, 0).dim() - 2)).triu(1)
             : mask;
}

Results scaled_masked_softmax(const ReferenceCall& call) {
  constexpr double kMasked = -10000;  // the kernel's own
  return {tensor(call, 0).mul(number(call, "scale")).masked_fill(softmax_mask(call), kMasked).softmax(-1)};
}

Results scaled_masked_softmax_backward(const ReferenceCall& call) {
  const at::Tensor& gradient = tensor(call, 0);
  const at::Tensor& weights = tensor(call, 1);
  return {gradient.sub(gradient.mul(weights).sum(-1, /*keepdim=*/true))
              .mul(weights)
              .mul(number(call, "scale"))
              .masked_fill(softmax_mask(call), 0)};
}

Results swiglu(const ReferenceCall& call) {
  const auto halves = tensor(call, 0).chunk(2, call["dim"].toInt());
  return {at::silu(halves.at(0)).mul(halves.at(1))};
}

Results swiglu_backward(const ReferenceCall& call) {
  const at::Tensor& gradient = tensor(call, 0);
  const auto halves = tensor(call, 1).chunk(2, call["dim"].toInt());
  return {at::cat({gradient.mul(halves.at(1)).mul(silu_slope(halves[0])), gradient.mul(at::silu(halves[0]))},
                  call["dim"].toInt())};
}

Results group_norm_silu(const ReferenceCall& call) {
  const at::Tensor& x = tensor(call, 0);
  const at::Tensor groups = x.reshape({x.size(0), call.arguments[3].toInt(), -1});
  const at::Tensor mean = groups.mean(-1, /*keepdim=*/true);
  const at::Tensor scale =
      groups.sub(mean).square().mean(-1, /*keepdim=*/true).add(call.arguments[4].toDouble()).rsqrt();
  at::Tensor normed = groups.sub(mean).mul(scale).reshape({x.size(0), x.size(1), -1});
  if (const auto gain = maybe(call.arguments[1])) normed = normed.mul(gain->unsqueeze(1));
  if (const auto bias = maybe(call.arguments[2])) normed = normed.add(bias->unsqueeze(1));
  return {at::silu(normed).reshape(x.sizes()), mean.squeeze(-1), scale.squeeze(-1)};
}

Results mish(const ReferenceCall& call) { return {at::mish(tensor(call, 0))}; }
Results mish_backward(const ReferenceCall& call) {
  return {at::mish_backward(tensor(call, 0), tensor(call, 1))};
}

/// The weights, the experts, and each choice's row when all first choices come first.
Results moe_gating(const ReferenceCall& call) {
  const at::Tensor& x = tensor(call, 0);
  const std::int64_t count = call.arguments[2].toInt();
  const auto [weights, order] = x.softmax(-1).sort(/*stable=*/true, -1, /*descending=*/true);
  at::Tensor experts = order.slice(-1, 0, count).to(at::kInt);
  if (const auto finished = maybe(call.arguments[1]))
    experts = experts.masked_fill(finished->unsqueeze(-1), x.size(-1));
  const at::Tensor rows = at::arange(experts.numel(), experts.options()).view({count, -1}).t();
  return {weights.slice(-1, 0, count).contiguous(), experts.contiguous(),
          rows.reshape(experts.sizes()).contiguous()};
}

Results sort(const ReferenceCall& call) {
  const at::Tensor values =
      std::get<0>(tensor(call, 0).sort(call["dim"].toInt(), call["descending"].toBool()));
  const auto out = maybe(call["out"]);
  return {out ? out->resize_as_(values).copy_(values) : values};
}

const bool kAll = [] {
  const std::initializer_list<std::pair<const char*, Results (*)(const ReferenceCall&)>> all{
      {"npu::npu_apply_adam", adam},
      {"npu::npu_apply_adam_w", adam_w},
      {"npu::npu_confusion_transpose", confusion_transpose},
      {"npu::npu_confusion_transpose_backward", confusion_transpose_backward},
      {"npu::fast_gelu", fast_gelu},
      {"npu::npu_fast_gelu", fast_gelu},
      {"npu::npu_fast_gelu_backward", fast_gelu_backward},
      {"npu::npu_layer_norm_eval", layer_norm},
      {"npu::npu_linear", linear},
      {"npu::npu_linear_backward", linear_backward},
      {"npu::npu_rms_norm", rms_norm},
      {"npu::npu_rms_norm_backward", rms_norm_backward},
      {"npu::npu_rotary_mul", rotary_mul},
      {"npu::npu_rotary_mul_backward", rotary_mul_backward},
      {"npu::npu_scaled_masked_softmax", scaled_masked_softmax},
      {"npu::npu_scaled_masked_softmax_backward", scaled_masked_softmax_backward},
      {"npu::npu_swiglu", swiglu},
      {"npu::npu_swiglu_backward", swiglu_backward},
      {"npu::npu_group_norm_silu", group_norm_silu},
      {"npu::npu_mish", mish},
      {"npu::npu_mish_backward", mish_backward},
      {"npu::npu_moe_gating_top_k_softmax", moe_gating},
      {"npu::npu_sort_v2", sort}};
  for (const auto& [op, reference] : all) register_reference(op, reference);
  return true;
}();

}  // namespace
}  // namespace freebench::perturb::ascend
