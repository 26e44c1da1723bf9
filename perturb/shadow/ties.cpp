#include "perturb/shadow/ties.h"

#include <cmath>

#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::perturb {
namespace {

/// 1 or -1 for each column.
at::Tensor signs_of_columns(const at::Tensor& real, const at::Tensor& twin) {
  return twin.mul(real).sum(-2, /*keepdim=*/true).lt(0).to(twin.scalar_type()).mul_(-2).add_(1);
}

}  // namespace

std::optional<std::vector<at::Tensor>> with_programs_mask(const intercept::Replay& replay,
                                                          std::span<const at::Tensor> wide,
                                                          std::span<const at::Tensor> results) {
  if (!replay.op().is(Family::kReturnsMask)) return std::nullopt;
  const double rate = replay.arguments()[1].toDouble();
  const bool trains = replay.arguments()[2].isNone() || replay.arguments()[2].toBool();
  return {{wide[0]
               .mul(intercept::moved(results[1], wide[0].device()))
               .mul_(trains && rate < 1 ? 1 / (1 - rate) : 1),
           results[1]}};
}

void align_signs(const Operator& op, std::span<const at::Tensor> results, std::span<const at::Tensor> twins) {
  if (op.is(Family::kEigenvectors) && twins[1].dim() >= 2) {
    twins[1].mul_(signs_of_columns(results[1], twins[1]));
  } else if (op.is(Family::kSingularVectors) && twins[0].dim() >= 2) {
    const at::Tensor left = signs_of_columns(results[0], twins[0]);
    const at::Tensor right = signs_of_columns(results[2].mT(), twins[2].mT());
    const std::int64_t pairs = twins[1].size(-1);  // these turn together, unless their singular value is zero
    const double resolution =
        static_cast<double>(pairs) * compare::precision_of(results[1].scalar_type()).roundoff;
    const at::Tensor is_zero = twins[1].le(twins[1].amax(-1, /*keepdim=*/true).mul(resolution)).unsqueeze(-2);
    right.narrow(-1, 0, pairs).copy_(right.narrow(-1, 0, pairs).where(is_zero, left.narrow(-1, 0, pairs)));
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

bool follows_program(const Operator& op) {
  return op.is(Family::kReturnsMask) || op.is(Family::kEigenvectors) || op.is(Family::kSingularVectors) ||
         op.is(Family::kRanks);
}

}  // namespace freebench::perturb
