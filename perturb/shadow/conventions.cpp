#include "perturb/shadow/conventions.h"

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

}  // namespace freebench::perturb
