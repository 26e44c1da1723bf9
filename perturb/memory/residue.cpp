#include "perturb/memory/residue.h"

#include <ATen/ops/constant_pad_nd.h>

#include "compare/device/traits.h"

namespace freebench::perturb {
namespace {

constexpr std::int64_t kGroup = 64;
constexpr double kLevels = 127;

std::int64_t groups_of(std::int64_t count) { return (count + kGroup - 1) / kGroup; }

/// Calls `visit(first, count, scales, levels)` for pieces that stay in a CPU's cache, or within a device's
/// scratch memory. `bytes` holds all the scales, and then all the levels.
void for_each_piece(const at::Tensor& real, const at::Tensor& bytes, const auto& visit) {
  const std::int64_t groups = groups_of(real.numel());
  const at::Tensor scales = bytes.narrow(0, 0, 4 * groups).view(at::kFloat).view({groups, 1});
  const at::Tensor levels = bytes.narrow(0, 4 * groups, kGroup * groups).view({groups, kGroup});
  const std::int64_t most =
      real.is_cpu() ? 1024 : groups_of(std::min<std::int64_t>(compare::scratch_bytes / 32, 1 << 24));
  for (std::int64_t group = 0; group < groups; group += most) {
    visit(group * kGroup, std::min(most * kGroup, real.numel() - (group * kGroup)),
          scales.slice(0, group, group + most), levels.slice(0, group, group + most));
  }
}

}  // namespace

std::optional<Residue> Residue::between(const at::Tensor& real, const at::Tensor& twin, double most_error) {
  Residue made{real.new_empty({(4 + kGroup) * groups_of(real.numel())}, at::kChar)};
  const at::Tensor error2 = twin.new_zeros({});
  const at::Tensor norm2 = twin.new_zeros({});
  for_each_piece(
      real, made.bytes,
      [&](std::int64_t first, std::int64_t count, const at::Tensor& scales, const at::Tensor& levels) {
        const at::Tensor wide = twin.narrow(0, first, count);
        at::Tensor difference = wide.sub(real.narrow(0, first, count));
        error2.add_(difference.dot(difference));
        norm2.add_(wide.dot(wide));
        if (count < levels.numel()) difference = at::constant_pad_nd(difference, {0, levels.numel() - count});
        difference = difference.view({-1, kGroup});
        scales.copy_(difference.abs().amax(1, /*keepdim=*/true).div_(kLevels))
            .clamp_min_(std::numeric_limits<float>::min());
        levels.copy_(difference.div_(scales).round_());
      });
  const bool is_near =
      error2.le(norm2.mul(most_error * most_error)).logical_and_(norm2.isfinite()).item<bool>();
  return is_near ? std::optional(std::move(made)) : std::nullopt;
}

void Residue::restore(const at::Tensor& real, const at::Tensor& twin) const {
  for_each_piece(
      real, bytes,
      [&](std::int64_t first, std::int64_t count, const at::Tensor& scales, const at::Tensor& levels) {
        const at::TensorOptions options = real.options().dtype(twin.scalar_type());
        const at::Tensor difference = levels.to(real.device()).to(options).mul_(scales.to(options));
        twin.narrow(0, first, count)
            .copy_(difference.view({-1}).narrow(0, 0, count).add_(real.narrow(0, first, count)));
      });
}

}  // namespace freebench::perturb
