#include "grad/error_shares.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "common/attempt.h"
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

/// One kernel's part of the sweep.
class Pullback {
 public:
  explicit Pullback(WideKernel& kernel) : kernel_(kernel), adjoints_(kernel.results.size()) {}

  /// What the kernel adds to <a, e>.
  double run() {
    const double of_results = take_adjoints();
    undo_writes();
    if (std::ranges::none_of(adjoints_, &at::Tensor::defined)) return 0;
    try {
      return of_results - give_adjoints();
    } catch (const Skipped&) {     // NOLINT(bugprone-empty-catch): it has no derivative
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): or none for these arguments
    }
    return of_results - carried_in();
  }

 private:
  double take_adjoints() {
    double sum = 0;
    for (std::size_t i = 0; i < adjoints_.size(); ++i) {
      const Access& result = kernel_.results[i];
      if (!result.buffer || !result.buffer->adjoint.defined()) continue;
      const Buffer& buffer = *result.buffer;
      adjoints_[i] = result.read(buffer.adjoint);
      wide_results_.emplace(i, result.read(buffer.wide));
      sum += along_error(adjoints_[i], result.read(buffer.real), wide_results_[i]);
      if (!kernel_.replay.op().writes) continue;
      adjoints_[i] = adjoints_[i].clone();
      wide_results_[i] = wide_results_[i].clone();
      result.write(buffer.adjoint, at::zeros_like(adjoints_[i]));
    }
    return sum;
  }

  void undo_writes() {
    for (const WideKernel::Input& input : kernel_.inputs) {
      if (!input.real.defined()) continue;
      Buffer& buffer = *input.access.buffer;
      if (std::exchange(buffer.is_shared, false))
        std::tie(buffer.wide, buffer.real) = std::pair(buffer.wide.clone(), buffer.real.clone());
      input.access.write(buffer.wide, input.wide);
      input.access.write(buffer.real, input.real);
    }
  }

  /// With `as_real`, the program's own values.
  [[nodiscard]] Tensors operands(bool as_real) const {
    Tensors all;
    for (const auto& [access, wide, real, dtype] : kernel_.inputs) {
      at::Tensor each =
          access.buffer ? access.read(as_real ? access.buffer->real : access.buffer->wide).to(dtype) : wide;
      all.push_back(kernel_.replay.operands()[all.size()].is_written() ? each.clone() : each);
    }
    return all;
  }

  /// Returns the sum over the inputs of <vjp, e>.
  double give_adjoints() {
    intercept::Replay& replay = kernel_.replay;
    for (std::size_t i = 0; i < kernel_.inputs.size(); ++i) {
      const std::shared_ptr<Buffer>& buffer = kernel_.inputs[i].access.buffer;
      intercept::Operand& operand = replay.operands()[i];
      operand.required_grad = buffer && !buffer->is_statistic && operand.is_input();
    }
    if (std::ranges::none_of(replay.operands(), &intercept::Operand::required_grad)) return 0;
    const perturb::AlteredCall call{.tensors = operands(false), .variation = {.widen_to = kernel_.dtype}};
    const Formula formula = formula_for(replay.op());
    const auto stand_in = [&](std::span<const at::Tensor> given) {
      const c10::AutoGradMode recording(true);
      return formula(replay, given);
    };
    const Tensors gradients =
        formula != nullptr ? vjp(replay, call.tensors, adjoints_, stand_in) : vjp(replay, call, adjoints_);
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

  /// The part of the results' <a, e> that a wide run on the program's own inputs has too.
  double carried_in() {
    const Tensors again = kernel_.replay.run(operands(true), {.widen_to = kernel_.dtype});
    double sum = 0;
    for (const auto& [i, wide] : wide_results_) {
      if (again.at(i).sizes() == wide.sizes()) sum += along_error(adjoints_[i], again[i], wide);
    }
    return sum;
  }

  WideKernel& kernel_;
  Tensors adjoints_;  // of the results
  std::map<std::size_t, at::Tensor> wide_results_;
};

/// The backward of `x.float()` rounds only because x is narrow, so that goes to the call which made x.
const rules::Kernel& blamed_for(const WideKernel& kernel) {
  if (kernel.site.label.stage == Stage::kForward || !kernel.site.op->is(Family::kCasts)) return kernel.site;
  const std::optional<rules::Kernel>& reader = kernel.results.front().buffer->reader;
  return reader ? *reader : kernel.site;
}

}  // namespace

std::vector<rules::SiteShare> error_shares(WideGraph graph, std::span<const perturb::TwinRef> of) {
  const c10::InferenceMode with_autograd(false);
  const c10::AutoGradMode recording(false);
  double squares = 0;
  for (const perturb::TwinRef& twin : of) {
    const std::shared_ptr<Buffer> buffer = graph.buffer_of(*twin);
    if (!buffer) continue;
    buffer->adjoint = buffer->real.sub(buffer->wide).nan_to_num_(0, 0, 0);
    squares += buffer->adjoint.dot(buffer->adjoint).item<double>();
  }
  std::deque<WideKernel> kernels = std::move(graph.kernels);
  graph = {};  // so that each buffer goes with its first kernel

  rules::ShareSums sums;
  for (; squares > 0 && !kernels.empty(); kernels.pop_back()) {
    WideKernel& kernel = kernels.back();
    sums.add(blamed_for(kernel), kernel.has_own_choices, kernel.underflows, Pullback(kernel).run() / squares);
  }
  return sums.sorted();
}

}  // namespace freebench::grad
