#include "grad/slopes.h"

#include <ATen/ops/zeros_like.h>

#include "intercept/tensors.h"
#include "perturb/probes.h"

namespace freebench::grad {
namespace {

/// The outputs, each value times its cotangent. A masked infinity weighs nothing.
std::vector<at::Tensor> weighted_outputs(const TapedCall& call, std::span<const at::Tensor> buffers) {
  std::vector<at::Tensor> terms;
  for (std::size_t i = 0; i < std::min(call.outputs.size(), call.cotangents.size()); ++i) {
    const at::Tensor& cotangent = call.cotangents[i];
    if (const auto& view = call.outputs[i]; view && cotangent.defined())
      terms.push_back(view->of(buffers).mul(cotangent).where(cotangent.ne(0), 0));
  }
  return terms;
}

bool are_equal(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() && a.numel() == b.numel() && a.flatten().equal(b.flatten());
}

}  // namespace

rules::Slopes slopes_of(const ForwardTape& tape, const TapedCall& call, std::size_t input) {
  constexpr int kDirections = 4;
  constexpr double kStep = 1e-6;
  const ForwardTape::View& view = call.inputs[input].value();  // NOLINT(bugprone-unchecked-optional-access)
  const at::Tensor values = view.of(tape.start()).nan_to_num(0, 0, 0);
  // Each value moves in proportion to itself, which keeps it on its side of zero.
  const at::Tensor reach = values.any().item<bool>() ? values : values.add(1);
  const std::vector<at::Tensor> unmoved = tape.run(tape.start());
  const std::vector<at::Tensor> middle = weighted_outputs(call, unmoved);

  rules::Slopes slopes{.has_steps = tape.has_steps};
  for (const auto& output : call.outputs)
    slopes.is_identity = slopes.is_identity || (output && are_equal(output->of(unmoved), values));
  for (const at::Tensor& cotangent : call.cotangents)
    slopes.passes_through = slopes.passes_through || are_equal(cotangent, call.gradients[input]);
  for (int direction = 0; direction < kDirections; ++direction) {
    std::vector<at::Tensor> change(tape.start().size());
    change[view.buffer] = at::zeros_like(tape.start()[view.buffer]);
    intercept::overwrite(view.of(change), reach.mul(perturb::noise_like(reach, direction + 1)));
    const auto moved = [&](double step) {
      std::vector<at::Tensor> start = tape.start();
      start[view.buffer] = start[view.buffer].add(change[view.buffer], step);
      return weighted_outputs(call, tape.run(std::move(start)));
    };
    double& claimed = slopes.claimed.emplace_back();
    for (std::size_t i = 0; i < call.inputs.size(); ++i) {  // arguments may share memory
      if (const auto& other = call.inputs[i];
          other && other->buffer == view.buffer && call.gradients[i].defined())
        claimed += call.gradients[i].mul(other->of(change)).sum().item<double>();
    }
    const std::vector<at::Tensor> above = moved(kStep);
    const std::vector<at::Tensor> below = moved(-kStep);
    double& measured = slopes.measured.emplace_back();
    for (std::size_t i = 0; i < middle.size(); ++i) {
      measured += above[i].sub(below[i]).sum().item<double>() / (2 * kStep);
      const double bend = above[i].add(below[i]).sub_(middle[i], 2).norm().item<double>() / (2 * kStep);
      const double rounding =
          ((64 * kFloat64.roundoff / (2 * kStep)) + call.roundoff) * middle[i].norm().item<double>();
      slopes.doubt = std::hypot(slopes.doubt, bend + rounding);
    }
  }
  return slopes;
}

}  // namespace freebench::grad
