#include "grad/pullback.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "grad/formulas.h"
#include "grad/vjp.h"

namespace freebench::grad {
namespace {

using Tensors = std::vector<at::Tensor>;

/// <adjoint, real - wide> over the finite products.
double along_error(const at::Tensor& adjoint, const at::Tensor& real, const at::Tensor& wide) {
  return real.to(wide.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
      .sub_(wide)
      .mul_(adjoint)
      .nan_to_num_(0, 0, 0)
      .sum()
      .item<double>();
}

}  // namespace

Pullback::Pullback(TapedKernel& kernel) : adjoints(kernel.results.size()), kernel_(kernel) {
  for (std::size_t i = 0; i < adjoints.size(); ++i) {
    const Access& result = kernel_.results[i];
    if (!result.buffer || !result.buffer->adjoint.defined()) continue;
    const Buffer& buffer = *result.buffer;
    adjoints[i] = result.read(buffer.adjoint);
    wide_results.emplace(i, result.read(buffer.wide));
    along_results += along_error(adjoints[i], result.read(buffer.real), wide_results[i]);
    if (!kernel_.replay.op().writes) continue;
    adjoints[i] = adjoints[i].clone();
    wide_results[i] = wide_results[i].clone();
    result.write(buffer.adjoint, at::zeros_like(adjoints[i]));
  }
  undo_writes();
}

void Pullback::undo_writes() {
  for (const TapedKernel::Input& input : kernel_.inputs) {
    if (!input.real.defined()) continue;
    Buffer& buffer = *input.access.buffer;
    if (std::exchange(buffer.is_shared, false))
      std::tie(buffer.wide, buffer.real) = std::pair(buffer.wide.clone(), buffer.real.clone());
    input.access.write(buffer.wide, input.wide);
    input.access.write(buffer.real, input.real);
  }
}

Tensors Pullback::operands(bool as_real) const {
  Tensors all;
  for (const auto& [access, wide, real, dtype] : kernel_.inputs) {
    at::Tensor each =
        access.buffer ? access.read(as_real ? access.buffer->real : access.buffer->wide).to(dtype) : wide;
    all.push_back(kernel_.replay.operands()[all.size()].is_written() ? each.clone() : each);
  }
  return all;
}

Tensors Pullback::vjps() {
  intercept::Replay& replay = kernel_.replay;
  for (std::size_t i = 0; i < kernel_.inputs.size(); ++i) {
    const std::shared_ptr<Buffer>& buffer = kernel_.inputs[i].access.buffer;
    intercept::Operand& operand = replay.operands()[i];
    operand.required_grad = buffer && !buffer->is_statistic && operand.is_input();
  }
  if (std::ranges::none_of(replay.operands(), &intercept::Operand::required_grad)) return {};
  const perturb::AlteredCall call{.tensors = operands(false), .variation = {.widen_to = kernel_.dtype}};
  const Formula formula = formula_for(replay.op());
  const auto stand_in = [&](std::span<const at::Tensor> given) {
    const c10::AutoGradMode recording(true);
    return formula(replay, given);
  };
  return formula != nullptr ? vjp(replay, call.tensors, adjoints, stand_in) : vjp(replay, call, adjoints);
}

std::optional<double> Pullback::give_adjoints() {
  Tensors gradients;
  try {
    gradients = vjps();
  } catch (const Skipped&) {
    return std::nullopt;
  } catch (const c10::Error&) {  // it has none for these arguments
    return std::nullopt;
  }
  double sum = 0;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const Access& access = kernel_.inputs[i].access;
    Buffer& buffer = *access.buffer;
    const at::Tensor gradient = gradients[i].nan_to_num(0, 0, 0);
    sum += along_error(gradient, access.read(buffer.real), access.read(buffer.wide));
    if (!buffer.adjoint.defined()) buffer.adjoint = at::zeros_like(buffer.wide);
    access.add(buffer.adjoint, gradient);
    buffer.reader = kernel_.site;
  }
  return sum;
}

double Pullback::carried_in() const {
  const Tensors again = kernel_.replay.run(operands(true), {.widen_to = kernel_.dtype});
  double sum = 0;
  for (const auto& [i, wide] : wide_results) {
    if (again.at(i).sizes() == wide.sizes()) sum += along_error(adjoints[i], again[i], wide);
  }
  return sum;
}

}  // namespace freebench::grad
