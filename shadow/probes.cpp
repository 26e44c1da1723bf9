#include "shadow/probes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "compare/tolerance.h"
#include "grad/vjp.h"
#include "intercept/tensors.h"

namespace freebench::shadow {
namespace {

/// Uniform in (-1, 1), the same in every run, and from a generator of its own. A short pattern is repeated,
/// since drawing costs more than most operators.
at::Tensor noise_like(const at::Tensor& tensor, std::uint64_t seed) {
  constexpr std::int64_t kPeriod = 4093;  // prime, so that rows do not line up
  const std::int64_t count = std::max<std::int64_t>(tensor.numel(), 1);
  const at::Tensor pattern =
      at::empty({std::min(count, kPeriod)}, at::kFloat).uniform_(-1, 1, at::detail::createCPUGenerator(seed));
  const at::Tensor repeated = pattern.to(tensor.options()).repeat({(count + kPeriod - 1) / kPeriod});
  return repeated.slice(0, 0, tensor.numel()).view(tensor.sizes());
}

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

bool Sampler::chooses(const intercept::Operator& op, const Label& label) {
  Count*& count = by_site_[{&op, label.stage == Stage::kForward, label.place}];
  if (count == nullptr) count = &by_line_[{&op, label.stage, label.place->line, label.place->file}];
  if (++count->calls < count->due || allowance_ == 0) return false;
  count->due = 4 * count->calls;
  --allowance_;
  return true;
}

std::vector<at::Tensor> with_noise(const intercept::Replay& replay, std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> moved;
  for (const intercept::Operand& operand : replay.operands()) {
    const at::Tensor& tensor = tensors[moved.size()];
    if (operand.is_input() && intercept::is_floating(tensor)) {
      const double size = 4 * compare::precision_of(tensor.scalar_type()).roundoff;
      moved.push_back(tensor.mul(noise_like(tensor, moved.size()).mul_(size).add_(1)));
    } else {
      moved.push_back(operand.is_written() ? intercept::copy_of(tensor) : tensor);
    }
  }
  return moved;
}

std::optional<double> slope_error(const grad::SavedCall& call, std::span<const at::Tensor> cotangents) {
  // Each value moves in proportion to itself, which keeps it on its side of zero.
  constexpr double kStep = 1e-6;
  const intercept::Replay& replay = call.replay;
  std::vector<at::Tensor> centre;
  std::vector<at::Tensor> directions;
  for (const intercept::Operand& operand : replay.operands()) {
    centre.push_back(intercept::is_floating(operand.tensor) ? operand.tensor.to(at::kDouble)
                                                            : operand.tensor);
    const at::Tensor& x = centre.back();
    directions.push_back(operand.required_grad ? x.nan_to_num(0, 0, 0).mul_(noise_like(x, centre.size()))
                                               : at::Tensor());
  }
  const auto moved = [&](double step) {
    perturb::Plan plan{.variation = {.widen_to = at::kDouble}};
    for (std::size_t i = 0; i < centre.size(); ++i) {
      const bool moves = directions[i].defined() && step != 0;
      const bool copies = replay.operands()[i].is_written();
      plan.tensors.push_back(moves ? centre[i].add(directions[i], step) : centre[i]);
      if (copies && !moves) plan.tensors.back() = intercept::copy_of(centre[i]);
    }
    return plan;
  };
  const auto results_at = [&](double step) {
    return replay.run(moved(step).tensors, {.widen_to = at::kDouble});
  };

  Terms claimed;
  const std::vector<at::Tensor> gradients = grad::vjp(replay, moved(0), cotangents);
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
  if (error <= compare::kLeastTolerance) return error;

  // A kink, such as a tie in max, or rounding in float64 itself, may explain the gap.
  const std::vector<at::Tensor> middle = results_at(0);
  Terms bend;
  Terms size;
  for (std::size_t i = 0; i < cotangents.size(); ++i) {
    if (!cotangents[i].defined()) continue;
    bend.add(weighted(i, above[i].add(below[i]).sub(middle.at(i), 2)));
    size.add(weighted(i, middle[i]));
  }
  const double doubt = bend.norm + (64 * compare::precision_of(at::kDouble).roundoff * size.norm);
  // A result that did not move at all is too coarse to show a slope.
  const bool is_smooth = measured.norm > 0 && 2 * compare::kJump * bend.norm <= measured.norm;
  return is_smooth && gap > 2 * compare::kJump * doubt ? std::optional(error) : std::nullopt;
}

}  // namespace freebench::shadow
