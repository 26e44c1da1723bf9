#include "grad/grad_check.h"

#include <c10/core/GradMode.h>

#include <cmath>

#include "compare/device/traits.h"
#include "grad/vjp.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/tensors.h"
#include "rules/probes.h"

namespace freebench::grad {
namespace {

/// The sum and the norm of some terms.
struct Terms {
  void add(const at::Tensor& terms) {
    sum += terms.sum().item<double>();
    norm = std::hypot(norm, terms.norm().item<double>());
  }
  double sum = 0;
  double norm = 0;
};

}  // namespace

std::unique_ptr<intercept::Replay> GradCheck::choose(const intercept::Call& call, const Label& label) {
  const Operator& op = call.op();
  if (label.stage != Stage::kForward || op.custom || op.is(Family::kSurrogateGradient) ||
      !c10::GradMode::is_enabled())
    return nullptr;
  if (const std::scoped_lock lock(mutex_); !sampler_.chooses(op, label)) return nullptr;
  auto replay = std::make_unique<intercept::Replay>(call);
  if (replay->skip_reason() || !replay->records_graph()) return nullptr;
  const intercept::InternalOpsGuard internal;
  if (compare::widest_dtype(replay->device()) != at::kDouble) return nullptr;
  replay->prepare(/*keep_operands=*/true);
  return replay;
}

std::optional<double> gradient_error(const intercept::Replay& replay,
                                     std::span<const at::Tensor> cotangents) {
  // Each value moves in proportion to itself, which keeps it on its side of zero.
  constexpr double kStep = 1e-6;

  std::vector<at::Tensor> centre;
  std::vector<at::Tensor> directions;
  for (const intercept::Operand& operand : replay.operands()) {
    centre.push_back(intercept::is_floating(operand.tensor) ? operand.tensor.to(at::kDouble)
                                                            : operand.tensor);
    const at::Tensor& x = centre.back();
    directions.push_back(operand.required_grad
                             ? x.nan_to_num(0, 0, 0).mul_(perturb::noise_like(x, centre.size()))
                             : at::Tensor());
  }
  const auto moved = [&](double step) {
    perturb::AlteredCall altered{.variation = {.widen_to = at::kDouble}};
    for (std::size_t i = 0; i < centre.size(); ++i) {
      const bool moves = directions[i].defined() && step != 0;
      const bool copies = replay.operands()[i].is_written();
      altered.tensors.push_back(moves ? centre[i].add(directions[i], step) : centre[i]);
      if (copies && !moves) altered.tensors.back() = intercept::copy_of(centre[i]);
    }
    return altered;
  };
  const auto results_at = [&](double step) {
    return replay.run(moved(step).tensors, {.widen_to = at::kDouble});
  };

  Terms claimed;
  const std::vector<at::Tensor> gradients = vjp(replay, moved(0), cotangents);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined()) claimed.add(gradients[i].mul(directions[i]));
  }
  const std::vector<at::Tensor> above = results_at(kStep);
  const std::vector<at::Tensor> below = results_at(-kStep);
  const auto weighted = [&](std::size_t i, const at::Tensor& values) {
    return values.mul(cotangents[i])
        .where(cotangents[i].ne(0), 0)
        .div_(2 * kStep);  // a masked infinity weighs nothing
  };
  Terms measured;
  for (std::size_t i = 0; i < cotangents.size(); ++i) {
    if (cotangents[i].defined()) measured.add(weighted(i, above.at(i).sub(below.at(i))));
  }
  const double gap = std::abs(claimed.sum - measured.sum);
  const double error = gap / std::max(claimed.norm, measured.norm);
  if (!std::isfinite(error)) return std::nullopt;
  if (error <= rules::kLeastTolerance) return error;

  // A kink, such as a tie in max, or rounding in float64 itself, may explain the gap.
  const std::vector<at::Tensor> middle = results_at(0);
  Terms bend;
  Terms size;
  for (std::size_t i = 0; i < cotangents.size(); ++i) {
    if (!cotangents[i].defined()) continue;
    bend.add(weighted(i, above[i].add(below[i]).sub(middle.at(i), 2)));
    size.add(weighted(i, middle[i]));
  }
  const double rounding = 64 * kFloat64.roundoff * size.norm;
  return rules::is_smooth(gap, measured.norm, bend.norm, rounding) ? std::optional(error) : std::nullopt;
}

}  // namespace freebench::grad
