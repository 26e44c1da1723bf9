#include "grad/first_difference.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "grad/pullback.h"
#include "rules/agreement.h"

namespace freebench::grad {
namespace {

void add_adjoint(const Access& access, const at::Tensor& adjoint) {
  Buffer& buffer = *access.buffer;
  if (!buffer.adjoint.defined()) buffer.adjoint = at::zeros_like(buffer.wide);
  access.add(buffer.adjoint, adjoint.to(buffer.wide.scalar_type()));
}

/// Whether the values that matter most are among the kernel's inputs, as those of a `cat` or a cast are.
bool only_copies(const Pullback& pullback, const at::Tensor& wide, const at::Tensor& weights) {
  constexpr std::int64_t kTried = 8;
  const auto [largest, at] = weights.flatten().topk(std::min(kTried, weights.numel()));
  const at::Tensor values = wide.flatten().index_select(0, at).masked_select(largest.gt(0));
  const std::vector<at::Tensor> operands = pullback.operands();
  return std::ranges::all_of(values.unbind(), [&](const at::Tensor& value) {
    return std::ranges::any_of(operands, [&](const at::Tensor& each) {
      return each.is_floating_point() && each.device() == value.device() && each.eq(value).any().item<bool>();
    });
  });
}

/// Without a derivative, any of its inputs' values may matter.
void give_arbitrary_adjoints(const TapedKernel& kernel, double scale) {
  for (const TapedKernel::Input& input : kernel.inputs) {
    if (!input.access.buffer || input.access.buffer->is_statistic) continue;
    const at::Tensor wide = input.access.read(input.access.buffer->wide).nan_to_num(0, 0, 0);
    if (const auto size = wide.norm().item<double>(); size > 0)
      add_adjoint(input.access, arbitrary_like(wide).mul_(scale / size));
  }
}

}  // namespace

at::Tensor arbitrary_like(const at::Tensor& tensor) {
  return at::arange(tensor.numel(), at::TensorOptions(at::kDouble))
      .square_()
      .sin_()
      .add_(2)
      .reshape(tensor.sizes())
      .to(tensor.options());
}

Masks values_shown_right(Tape tape, LookUp look_up) {
  const c10::InferenceMode with_autograd(false);
  const c10::AutoGradMode recording(false);
  std::deque<TapedKernel> kernels = std::move(tape.kernels);
  tape = Tape(Tape::Use::kSweep);
  Masks masks;

  for (; !kernels.empty(); kernels.pop_back()) {
    TapedKernel& kernel = kernels.back();
    for (std::size_t index = 0; index < kernel.results.size(); ++index) {
      const Access& result = kernel.results[index];
      if (!result.buffer || result.buffer->is_statistic) continue;
      const at::Tensor wide = result.read(result.buffer->wide);
      const auto [present, absent] = look_up(kernel.site.position, index, wide);
      if (result.buffer->adjoint.defined() && absent.any().item<bool>())
        masks[{kernel.site.position, index}] =
            result.read(result.buffer->adjoint).mul(wide).abs_().gt(rules::kNextToNothing);
      // One value among absent ones is present by chance.
      const at::Tensor witnesses =
          present.logical_and(absent.roll(1).logical_or_(absent.roll(-1)).logical_not_());
      const auto count = witnesses.sum().item<std::int64_t>();
      if (!rules::is_paired(count, count + absent.sum().item<std::int64_t>())) continue;
      const at::Tensor seed = arbitrary_like(wide).div_(wide).masked_fill_(witnesses.logical_not(), 0);
      if (result.buffer->adjoint.defined())
        result.write(result.buffer->adjoint, result.read(result.buffer->adjoint).masked_fill(witnesses, 0));
      add_adjoint(result, seed);
    }
    if (Pullback pullback(kernel); pullback.has_adjoints()) pullback.give_adjoints();
  }

  return masks;
}

std::optional<Difference> first_difference(Tape tape, std::span<const Seed> seeds, LookUp look_up,
                                           bool counts_copies, const Masks& excused) {
  const c10::InferenceMode with_autograd(false);
  const c10::AutoGradMode recording(false);
  double squares = 0;
  for (const auto& [twin, tensor, adjoint] : seeds) {
    const std::shared_ptr<Buffer> buffer = twin ? tape.buffer_of(*twin) : nullptr;
    if (!buffer) continue;
    add_adjoint({buffer, tensor}, adjoint);
    squares += adjoint.square().sum().item<double>();
  }
  std::deque<TapedKernel> kernels = std::move(tape.kernels);
  tape = Tape(Tape::Use::kSweep);

  std::optional<Difference> first;
  for (; !kernels.empty(); kernels.pop_back()) {
    TapedKernel& kernel = kernels.back();
    Pullback pullback(kernel);
    double passed_on = 0;
    for (const auto& [index, wide] : pullback.wide_results) {
      at::Tensor& adjoint = pullback.adjoints[index];
      const auto [present, absent] = look_up(kernel.site.position, index, wide);
      const at::Tensor effects =
          adjoint.mul(counts_copies ? wide.abs().add_(1) : wide).abs_().nan_to_num_(0, 0, 0);
      const at::Tensor weights = effects.mul(absent);
      const auto effect = weights.sum().item<double>();
      const bool matters = rules::matters(effect, squares);
      if (const auto right = excused.find({kernel.site.position, index}); right != excused.end())
        weights.masked_fill_(right->second, 0);
      if (matters && rules::matters(weights.sum().item<double>(), squares) &&
          (counts_copies || !only_copies(pullback, wide, weights))) {
        const auto told = absent.logical_or(present).sum().item<double>();
        first = {kernel.site.position, weights.gt(0).sum().item<double>() / told, wide.sizes().vec()};
      }
      // The values that could not be told go with those that could.
      const bool agrees = !matters && rules::matters(effects.mul(present).sum().item<double>(), squares);
      adjoint = agrees ? at::Tensor() : adjoint.masked_fill(present, 0);
      if (adjoint.defined() && !adjoint.any().item<bool>()) adjoint = at::Tensor();
      passed_on += effect;
    }
    if (pullback.has_adjoints() && !pullback.give_adjoints()) give_arbitrary_adjoints(kernel, passed_on);
  }
  return first;
}

}  // namespace freebench::grad
