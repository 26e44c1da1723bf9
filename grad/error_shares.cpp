#include "grad/error_shares.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "grad/pullback.h"

namespace freebench::grad {
namespace {

/// What the kernel adds to <a, e>.
double added_by(TapedKernel& kernel) {
  Pullback pullback(kernel);
  if (!pullback.has_adjoints()) return 0;
  const std::optional<double> came_in = pullback.give_adjoints();
  return pullback.along_results - (came_in ? *came_in : pullback.carried_in());
}

/// The backward of `x.float()` rounds only because x is narrow, so that goes to the call which made x.
const rules::Kernel& blamed_for(const TapedKernel& kernel) {
  if (kernel.site.label.stage == Stage::kForward || !kernel.site.op->is(Family::kCasts)) return kernel.site;
  const std::optional<rules::Kernel>& reader = kernel.results.front().buffer->reader;
  return reader ? *reader : kernel.site;
}

}  // namespace

std::vector<rules::SiteShare> error_shares(Tape tape, std::span<const perturb::TwinRef> of) {
  const c10::InferenceMode with_autograd(false);
  const c10::AutoGradMode recording(false);
  double squares = 0;
  for (const perturb::TwinRef& twin : of) {
    const std::shared_ptr<Buffer> buffer = tape.buffer_of(*twin);
    if (!buffer) continue;
    buffer->adjoint = buffer->real.sub(buffer->wide).nan_to_num_(0, 0, 0);
    squares += buffer->adjoint.dot(buffer->adjoint).item<double>();
  }
  std::deque<TapedKernel> kernels = std::move(tape.kernels);
  tape = {};  // so that each buffer goes with its first kernel

  rules::ShareSums sums;
  for (; squares > 0 && !kernels.empty(); kernels.pop_back()) {
    TapedKernel& kernel = kernels.back();
    sums.add(blamed_for(kernel), kernel.has_own_choices, kernel.underflows, added_by(kernel) / squares);
  }
  return sums.sorted();
}

}  // namespace freebench::grad
