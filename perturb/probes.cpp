#include "perturb/probes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::perturb {

// A short pattern is repeated, since drawing costs more than most operators.
at::Tensor noise_like(const at::Tensor& tensor, std::uint64_t seed) {
  constexpr std::int64_t kPeriod = 4093;  // prime, so that rows do not line up
  const std::int64_t count = std::max<std::int64_t>(tensor.numel(), 1);
  const at::Tensor pattern =
      at::empty({std::min(count, kPeriod)}, at::kFloat).uniform_(-1, 1, at::detail::createCPUGenerator(seed));
  const at::Tensor repeated = pattern.to(tensor.options()).repeat({(count + kPeriod - 1) / kPeriod});
  return repeated.slice(0, 0, tensor.numel()).view(tensor.sizes());
}

bool Sampler::chooses(const Operator& op, const Label& label) {
  Count*& count = by_site_[{&op, label.stage == Stage::kForward, label.place}];
  if (count == nullptr) count = &by_line_[{&op, label.stage, label.place->line, label.place->file}];
  // Under a budget they are few, so that a checked step's cost can be planned for. A call that is due stays
  // due.
  if (++count->calls < count->due || (is_limited_ && chosen_ == 2)) return false;
  count->due = 4 * count->calls;
  ++chosen_;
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

}  // namespace freebench::perturb
