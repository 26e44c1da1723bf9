#include "perturb/shadow/conventions.h"

#include <cmath>

#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::perturb {
namespace {

/// 1 or -1 for each column.
at::Tensor signs_of_columns(const at::Tensor& real, const at::Tensor& twin) {
  return twin.mul(real).sum(-2, /*keepdim=*/true).lt(0).to(twin.scalar_type()).mul_(-2).add_(1);
}

/// What a wide program would have in place of a small bound that comes from a narrow dtype.
std::optional<double> wider_floor(double bound, const Precision& own, const at::Tensor& values) {
  const Precision& wide = compare::precision_of(values.scalar_type());
  const double eps = 2 * own.roundoff;
  const double wide_eps = 2 * wide.roundoff;
  if (bound == eps) return wide_eps;
  if (bound == 1 - eps) return 1 - wide_eps;
  // The smaller ones are mostly there to guard exact zeros.
  if ((bound != eps * eps && bound != own.smallest_normal) || !values.is_cpu() || !values.all().item<bool>())
    return std::nullopt;
  return bound == eps * eps ? wide_eps * wide_eps : wide.smallest_normal;
}

}  // namespace

std::optional<std::vector<at::Tensor>> with_programs_mask(const intercept::Replay& replay,
                                                          std::span<const at::Tensor> wide,
                                                          std::span<const at::Tensor> results) {
  if (!replay.op().is(Family::kReturnsMask)) return std::nullopt;
  const double rate = replay.arguments()[1].toDouble();
  const bool trains = replay.arguments()[2].isNone() || replay.arguments()[2].toBool();
  return {{wide[0].mul(results[1]).mul_(trains && rate < 1 ? 1 / (1 - rate) : 1), results[1]}};
}

void align_signs(const Operator& op, std::span<const at::Tensor> results, std::span<const at::Tensor> twins) {
  if (op.is(Family::kEigenvectors) && twins[1].dim() >= 2) {
    twins[1].mul_(signs_of_columns(results[1], twins[1]));
  } else if (op.is(Family::kSingularVectors) && twins[0].dim() >= 2) {
    const at::Tensor left = signs_of_columns(results[0], twins[0]);
    const at::Tensor right = signs_of_columns(results[2].mT(), twins[2].mT());
    const std::int64_t pairs = twins[1].size(-1);  // these turn together, or their product would change
    right.narrow(-1, 0, pairs).copy_(left.narrow(-1, 0, pairs));
    twins[0].mul_(left);
    twins[2].mT().mul_(right);
  }
}

void align_order(const intercept::Replay& replay, std::span<const at::Tensor> wide,
                 std::span<const at::Tensor> results, std::span<at::Tensor> twins) {
  if (!replay.op().is(Family::kRanks) || replay.op().writes || wide[0].dim() == 0) return;
  const std::int64_t dim = replay.arguments()[2].toInt();
  const auto sorted = [&](const at::Tensor& indices) { return std::get<0>(indices.sort(dim)); };
  const at::Tensor is_masked =
      results[0].to(at::kFloat).le(-1 / kFloat32.roundoff);  // no score shows beside it
  const at::Tensor are_same = sorted(results[1]).eq(sorted(twins[1])).all(dim, /*keepdim=*/true);
  twins[1] = results[1].where(are_same.logical_or(is_masked.any(dim, /*keepdim=*/true)), twins[1]);
  twins[0] = wide[0].gather(dim, twins[1]);
}

bool widen_bounds(intercept::Replay& replay, std::span<at::Tensor> wide) {
  const Precision& own = compare::precision_of(replay.operands()[0].tensor.scalar_type());
  // An infinity that both runs have is a mask, which such a bound is there to make finite.
  const auto is_masked = [&] { return wide[0].is_cpu() && wide[0].isinf().any().item<bool>(); };
  bool found = false;
  for (c10::IValue& argument : replay.arguments()) {
    if (!argument.isDouble() && !argument.isInt()) continue;
    const auto bound = argument.toScalar().toDouble();
    const bool is_near_largest =
        std::abs(bound) >= own.largest / 2 && std::abs(bound) <= own.largest && !is_masked();
    const std::optional<double> wider =
        is_near_largest ? std::copysign(HUGE_VAL, bound) : wider_floor(bound, own, wide[0]);
    if (!wider) continue;
    argument = *wider;
    found = true;
  }
  for (std::size_t i = 1; i < wide.size(); ++i) {
    if (wide[i].dim() > 0 || !wide[i].is_floating_point() || replay.operands()[i].is_written()) continue;
    const at::Tensor is_near_largest = wide[i].abs().ge(own.largest / 2);
    if ((wide[i].is_cpu() && !is_near_largest.item<bool>()) || is_masked()) continue;
    found = found || wide[i].is_cpu();
    wide[i] = wide[i].mul(HUGE_VAL).where(is_near_largest, wide[i]);
  }
  return found;
}

bool widen_added_eps(const intercept::Replay& replay, std::span<at::Tensor> wide) {
  const auto operands = replay.operands();
  if (!replay.op().is(Family::kAdds) || operands.size() != 2 || !intercept::is_floating(operands[0].tensor) ||
      operands[0].tensor.itemsize() != 2 || !operands[1].tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return false;
  const double eps = 2 * compare::precision_of(operands[0].tensor.scalar_type()).roundoff;
  if (operands[1].tensor.is_complex() || operands[1].tensor.item<double>() != eps) return false;
  const double wide_eps = 2 * compare::precision_of(wide[0].scalar_type()).roundoff;
  wide[1] = wide[0].new_full(wide[0].sizes(), wide_eps).masked_fill_(wide[0].eq(0), eps);
  return true;
}

}  // namespace freebench::perturb
