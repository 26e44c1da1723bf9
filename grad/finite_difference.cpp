#include "grad/finite_difference.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "grad/experiments.h"
#include "grad/vjp.h"
#include "intercept/tensors.h"
#include "perturb/probes.h"
#include "rules/probes.h"

namespace freebench::grad {
namespace {

// Relative to the values.
constexpr double kFineStep = 1e-6;
constexpr double kCoarseStep = 0.05;

/// The sum and the norm of some terms.
struct Terms {
  void add(const at::Tensor& terms) {
    sum += terms.sum().item<double>();
    norm = std::hypot(norm, terms.norm().item<double>());
  }
  double sum = 0;
  double norm = 0;
};

/// `results_at(h)` gives f(x + h v).
class CentralDifference {
 public:
  using Results = std::vector<at::Tensor>;

  CentralDifference(c10::function_ref<Results(double)> results_at, std::span<const at::Tensor> cotangents,
                    double step = kFineStep)
      : cotangents_(cotangents), step_(step), above_(results_at(step)), below_(results_at(-step)) {}

  [[nodiscard]] Terms derivative() const {
    return weighted([&](std::size_t i) { return above_[i].sub(below_.at(i)); });
  }
  /// What a kink, such as a tie in max, may have put into that. `middle` is f(x).
  [[nodiscard]] double bend(const Results& middle) const {
    return weighted([&](std::size_t i) { return above_[i].add(below_[i]).sub_(middle.at(i), 2); }).norm;
  }
  /// And what rounding may have: float64's own, and that of gradients which were computed with `roundoff`.
  [[nodiscard]] double rounding(const Results& middle, double roundoff = 0) const {
    const double size = weighted([&](std::size_t i) { return middle[i]; }).norm;
    return ((64 * kFloat64.roundoff) + (2 * step_ * roundoff)) * size;
  }

 private:
  /// A masked infinity weighs nothing.
  [[nodiscard]] Terms weighted(c10::function_ref<at::Tensor(std::size_t)> values) const {
    Terms terms;
    for (std::size_t i = 0; i < std::min(cotangents_.size(), above_.size()); ++i) {
      if (const at::Tensor& cotangent = cotangents_[i]; cotangent.defined() && above_[i].defined())
        terms.add(values(i).mul(cotangent).where(cotangent.ne(0), 0).div_(2 * step_));
    }
    return terms;
  }

  std::span<const at::Tensor> cotangents_;
  double step_;
  Results above_;
  Results below_;
};

/// Each value moves in proportion to itself, which keeps it on its side of zero. A symmetric matrix stays so,
/// since a function may be defined on no other.
at::Tensor direction_at(const at::Tensor& values, std::uint64_t seed) {
  const at::Tensor finite = values.nan_to_num(0, 0, 0);
  at::Tensor direction = finite.mul(perturb::noise_like(values, seed));
  const bool is_symmetric =
      values.dim() >= 2 && values.size(-1) == values.size(-2) &&
      finite.sub(finite.mT()).norm().item<double>() <= rules::kLeastTolerance * finite.norm().item<double>();
  return is_symmetric ? direction.add(direction.mT()).div_(2) : direction;
}

bool are_equal(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() && a.numel() == b.numel() && a.flatten().equal(b.flatten());
}

}  // namespace

double gradient_error(const intercept::Replay& replay, std::span<const at::Tensor> cotangents) try {
  std::vector<at::Tensor> centre;
  std::vector<at::Tensor> directions;
  for (const intercept::Operand& each : replay.operands()) {
    centre.push_back(intercept::is_floating(each.tensor) ? each.tensor.to(at::kDouble) : each.tensor);
    directions.push_back(each.required_grad ? direction_at(centre.back(), centre.size()) : at::Tensor());
  }
  const auto moved = [&](double step) {
    std::vector<at::Tensor> tensors = centre;
    for (std::size_t i = 0; i < centre.size(); ++i) {
      if (directions[i].defined() && step != 0)
        tensors[i] = centre[i].add(directions[i], step);
      else if (replay.operands()[i].is_written())
        tensors[i] = intercept::copy_of(centre[i]);
    }
    return tensors;
  };
  const auto results_at = [&](double step) { return replay.run(moved(step), {.widen_to = at::kDouble}); };

  Terms claimed;
  const std::vector<at::Tensor> gradients = vjp(replay, {moved(0), {.widen_to = at::kDouble}}, cotangents);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined()) claimed.add(gradients[i].mul(directions[i]));
  }
  const CentralDifference difference(results_at, cotangents);
  const Terms measured = difference.derivative();
  const double gap = std::abs(claimed.sum - measured.sum);
  const double error = gap / std::max(claimed.norm, measured.norm);
  if (error <= rules::kLeastTolerance) return error;
  if (std::isfinite(error)) {
    const std::vector<at::Tensor> middle = results_at(0);
    if (rules::is_smooth(gap, measured.norm, difference.bend(middle), difference.rounding(middle)))
      return error;
  }
  throw Skipped{Skip::kNotSmooth};
} catch (const c10::Error&) {  // a step beyond the operator's domain
  throw Skipped{Skip::kNotSmooth};
}

rules::DirectionalDerivatives derivatives_of(const Tape& tape, const TapedCall& call, std::size_t input) {
  constexpr int kDirections = 4;
  const Access& view = call.inputs[input];
  const at::Tensor start = view.buffer->start.best().to(at::kDouble);
  const at::Tensor values = view.read(start).nan_to_num(0, 0, 0);
  const at::Tensor change = at::zeros_like(start);
  std::vector<Moment> moments;
  std::vector<std::size_t> outputs;
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    if (call.outputs[i].buffer) moments.push_back({call.outputs[outputs.emplace_back(i)].buffer});
  }
  const Playback forward(tape, moments);
  const bool has_choices = has_branches(forward);
  const auto results_at = [&](double step) {
    Lane lane = Lane::wide();
    lane.set(*view.buffer, start.add(change, step));
    std::vector<at::Tensor> results(call.outputs.size());
    forward.play(
        {&lane}, [&](const TapedKernel& kernel) { lane.run(kernel, at::kDouble); },
        [&](std::size_t i, const at::Tensor& flat) {
          results[outputs[i]] = call.outputs[outputs[i]].read(flat).to(at::kDouble);
        });
    return results;
  };
  const std::vector<at::Tensor> middle = results_at(0);

  rules::DirectionalDerivatives found{
      .is_identity = std::ranges::any_of(middle, std::bind_front(are_equal, values)),
      .passes_through =
          std::ranges::any_of(call.cotangents, std::bind_front(are_equal, call.gradients[input]))};
  for (int seed = 1; seed <= kDirections; ++seed) {
    view.write(change, direction_at(values.any().item<bool>() ? values : values.add(1), seed));
    double& claimed = found.claimed.emplace_back();
    for (std::size_t i = 0; i < call.inputs.size(); ++i) {  // arguments may share memory
      if (call.inputs[i].buffer == view.buffer && call.gradients[i].defined())
        claimed += call.gradients[i].mul(call.inputs[i].read(change)).sum().item<double>();
    }
    const CentralDifference difference(results_at, call.cotangents);
    found.measured.push_back(difference.derivative().sum);
    if (claimed ==
        0) {  // at a saddle, such as that of a cube, the difference is all a higher power of the step
      const double doubled = CentralDifference(results_at, call.cotangents, 2 * kFineStep).derivative().sum;
      found.uncertainty =
          std::hypot(found.uncertainty, std::max(0.0, std::abs(doubled) - std::abs(found.measured.back())));
    }
    if (has_choices)
      found.over_wide_steps.push_back(
          CentralDifference(results_at, call.cotangents, kCoarseStep).derivative().sum);
    found.uncertainty =
        std::hypot(found.uncertainty, difference.bend(middle) + difference.rounding(middle, call.roundoff));
  }
  return found;
}

}  // namespace freebench::grad
