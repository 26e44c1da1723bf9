#include "perturb/shadow/constants.h"

#include <cmath>

#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::perturb {
namespace {

bool guards(const Operator& op, const Argument& argument) {
  const bool by_role = op.is(Family::kClamps) || op.is(Family::kExtremes) || op.is(Family::kCompares) ||
                       (op.is(Family::kAdds) && !argument.is_keyword);
  return by_role || argument.name == "eps";
}

}  // namespace

std::optional<double> WideConstants::replacement(double constant, at::ScalarType of_values) {
  constexpr double kLargestMultiple = 16;
  const Precision& wide = compare::precision_of(dtype_);
  const double size = std::abs(constant);
  const bool is_in_16_bits = c10::elementSize(of_values) == 2;
  // The eps of bfloat16 is also a multiple of that of float16.
  const bool is_half = of_values == at::kHalf;
  for (const Precision* narrow : {is_half ? &kFloat16 : &kBFloat16, is_half ? &kBFloat16 : &kFloat16}) {
    const double eps = 2 * narrow->roundoff;
    const double wide_eps = 2 * wide.roundoff;
    const auto multiple = [&](double value, double unit) {
      const double times = value / unit;
      return times >= 1 && times == std::floor(times) && times <= (is_in_16_bits ? kLargestMultiple : 1)
                 ? times
                 : 0;
    };
    std::optional<double> found;
    if (const double times = multiple(size, eps); times > 0) found = times * wide_eps;
    if (const double times = multiple(1 - size, eps); times > 0) found = 1 - (times * wide_eps);
    if (size == eps * eps) found = wide_eps * wide_eps;
    if (size == narrow->smallest_normal && narrow == &kFloat16) found = wide.smallest_normal;
    const bool is_large = narrow == &kFloat16 && size >= narrow->largest / 2 && size <= narrow->largest;
    if (is_large) found = HUGE_VAL;
    if (!found) continue;
    std::tie(narrow_, are_large_) = std::tie(narrow, is_large);
    return std::copysign(*found, constant);
  }
  return std::nullopt;
}

WideConstants::WideConstants(const intercept::Replay& replay, std::span<const at::Tensor> wide,
                             at::ScalarType dtype)
    : dtype_(dtype) {
  const Operator& op = replay.op();
  const auto operands = replay.operands();
  if (operands.empty() || !intercept::is_floating(operands[0].tensor) || op.is(Family::kListwise) ||
      op.is(Family::kOpaque) || replay.pass_through)
    return;
  const at::ScalarType of_values = operands[0].tensor.scalar_type();
  for (std::size_t i = 0; i < replay.arguments().size(); ++i) {
    const c10::IValue& value = replay.arguments()[i];
    if ((!value.isDouble() && !value.isInt()) || !guards(op, op.arguments[i])) continue;
    if (const std::optional<double> found = replacement(value.toScalar().toDouble(), of_values))
      arguments_.emplace_back(i, *found);
  }
  for (std::size_t i = 1; i < operands.size(); ++i) {
    if (wide[i].dim() > 0 || !wide[i].is_cpu() || !wide[i].is_floating_point() || operands[i].is_written() ||
        !guards(op, *operands[i].argument))
      continue;
    if (const std::optional<double> found = replacement(wide[i].item<double>(), of_values))
      operands_.emplace_back(i, *found);
  }
}

std::vector<at::Tensor> run_on_copies(const intercept::Replay& replay, std::span<const at::Tensor> tensors,
                                      at::ScalarType dtype) {
  std::vector<at::Tensor> own(tensors.begin(), tensors.end());
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (replay.operands()[i].is_written()) own[i] = intercept::copy_of(own[i]);
  }
  return replay.run(own, {.widen_to = dtype});
}

std::vector<at::Tensor> WideConstants::run(const intercept::Replay& replay,
                                           std::span<const at::Tensor> tensors) const {
  intercept::Replay changed = replay;
  std::vector<at::Tensor> operands(tensors.begin(), tensors.end());
  for (const auto& [index, value] : arguments_) changed.arguments()[index] = value;
  for (const auto& [index, value] : operands_)
    operands[index] = operands[index].new_full({}, value, operands[index].options().dtype(dtype_));
  std::vector<at::Tensor> results = run_on_copies(changed, operands, dtype_);
  const at::Tensor& values = tensors[0];
  if (results[0].sizes() == values.sizes())
    results[0] =
        run_on_copies(replay, tensors, dtype_)[0].where(values.eq(0).logical_or_(values.isinf()), results[0]);
  return results;
}

}  // namespace freebench::perturb
