#include "grad/pullback.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "grad/formulas.h"
#include "grad/playback.h"
#include "grad/vjp.h"

namespace freebench::grad {
namespace {

using Tensors = std::vector<at::Tensor>;

}  // namespace

Pullback::Pullback(TapedKernel& kernel) : adjoints(kernel.results.size()), kernel_(kernel) {
  for (std::size_t i = 0; i < adjoints.size(); ++i) {
    const Access& result = kernel_.results[i];
    if (!result.buffer || !result.buffer->adjoint.defined()) continue;
    const Buffer& buffer = *result.buffer;
    adjoints[i] = result.read(buffer.adjoint);
    wide_results.emplace(i, result.read(buffer.wide));
    if (!kernel_.replay.op().writes) continue;
    adjoints[i] = adjoints[i].clone();
    wide_results[i] = wide_results[i].clone();
    result.write(buffer.adjoint, at::zeros_like(adjoints[i]));
  }
  undo_writes();
}

void Pullback::undo_writes() {
  for (const TapedKernel::Input& input : kernel_.inputs) {
    if (!input.overwritten.defined()) continue;
    Buffer& buffer = *input.access.buffer;
    if (std::exchange(buffer.is_shared, false)) buffer.wide = buffer.wide.clone();
    input.access.write(buffer.wide, input.overwritten);
  }
}

Tensors Pullback::operands() const {
  Lane lane = Lane::wide();
  for (const TapedKernel::Input& input : kernel_.inputs) {
    if (input.access.buffer) lane.set(*input.access.buffer, input.access.buffer->wide);
  }
  return lane.operands(kernel_, kernel_.dtype);
}

Tensors Pullback::vjps() {
  intercept::Replay& replay = kernel_.replay;
  for (std::size_t i = 0; i < kernel_.inputs.size(); ++i) {
    const std::shared_ptr<Buffer>& buffer = kernel_.inputs[i].access.buffer;
    intercept::Operand& operand = replay.operands()[i];
    operand.required_grad = buffer && !buffer->is_statistic && operand.is_input();
  }
  if (std::ranges::none_of(replay.operands(), &intercept::Operand::required_grad)) return {};
  const perturb::AlteredCall call{.tensors = operands(), .variation = {.widen_to = kernel_.dtype}};
  const Formula formula = formula_for(replay.op());
  const auto stand_in = [&](std::span<const at::Tensor> given) {
    const c10::AutoGradMode recording(true);
    return formula(replay, given);
  };
  return formula != nullptr ? vjp(replay, call.tensors, adjoints, stand_in) : vjp(replay, call, adjoints);
}

bool Pullback::give_adjoints() {
  Tensors gradients;
  try {
    gradients = vjps();
  } catch (const Skipped&) {
    return false;
  } catch (const c10::Error&) {  // it has none for these arguments
    return false;
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const Access& access = kernel_.inputs[i].access;
    Buffer& buffer = *access.buffer;
    if (!buffer.adjoint.defined()) buffer.adjoint = at::zeros_like(buffer.wide);
    access.add(buffer.adjoint, gradients[i].nan_to_num(0, 0, 0));
  }
  return true;
}

}  // namespace freebench::grad
