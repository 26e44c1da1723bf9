#include "perturb/probes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <numbers>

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

at::Tensor moved(const at::Tensor& values, double size, std::uint32_t seed, at::ScalarType dtype) {
  constexpr std::int64_t kHalves = 1 << 16;
  constexpr std::int32_t kBeyondFourBits = (1 << 20) - 1;
  const at::Tensor flat =
      intercept::plain_view(values, {intercept::extent_of(values)}, {1}, values.storage_offset());
  at::Tensor result;
  if (flat.itemsize() == 2 && flat.numel() > kHalves) {
    const at::Tensor all =
        at::arange(kHalves, flat.options().dtype(at::kInt)).to(at::kShort).view(flat.scalar_type());
    result = moved(all, size, seed, dtype)
                 .index_select(0, flat.view(at::kShort).to(at::kInt).bitwise_and_(kHalves - 1));
  } else {
    at::Tensor hash = flat.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).view(at::kInt);
    const at::Tensor is_exact = hash.bitwise_and(kBeyondFourBits).eq(0);
    hash.add_(static_cast<std::int32_t>((seed + 1) * 0x9E3779B9U));
    for (const std::int32_t factor : {0x21F0AAAD, 0x735A2D97})
      hash.bitwise_xor_(hash.bitwise_right_shift(15)).mul_(factor);
    result = hash.masked_fill_(is_exact, 0)
                 .to(dtype)
                 .mul_(size * std::numbers::sqrt3 * 0x1p-31)
                 .add_(1)
                 .mul_(flat);
  }
  return intercept::plain_view(result, values.sizes(), values.strides(), 0);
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
