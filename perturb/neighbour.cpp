// A neighbour has the mean and the covariance of the batch that it is made from, and other values.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randperm.h>

#include <algorithm>
#include <limits>
#include <numbers>

#include "perturb/domain.h"
#include "perturb/mutation.h"

namespace freebench::perturb {

at::Tensor neighbour_of(const at::Tensor& given, double reach, std::int64_t draw) {
  const Domain domain(given, reach);
  const bool is_mask = domain.is_discrete() && domain.low() >= 0 && domain.high() <= 1;
  const auto* const size = std::ranges::find_if(given.sizes(), [](std::int64_t each) { return each > 1; });
  if (domain.is_fixed() || is_mask || size == given.sizes().end()) return given;
  const at::Tensor values = in_float64_on_host(given);
  if (domain.is_discrete()) {
    // Each row ends as another does. Every value stays in its column, since columns may have their own
    // ranges.
    if (given.is_floating_point() || given.dim() < 2 || given.size(-1) < 2) return given;
    const std::int64_t cut = 1 + (draw * 7 % (given.size(-1) - 1));
    at::Tensor crossed = given.clone();
    crossed.slice(-1, cut).copy_(given.roll(1, 0).slice(-1, cut));
    return crossed;
  }
  // Each row is turned towards another, around the mean of all rows.
  at::Generator dice = at::detail::createCPUGenerator(static_cast<std::uint64_t>(draw));
  const at::Tensor rows = values.reshape({*size, -1});
  const at::Tensor is_ordinary = rows.abs().le(std::max(-domain.low(), domain.high()));
  const at::Tensor mean = rows.where(is_ordinary, std::numeric_limits<double>::quiet_NaN()).nanmean(0);
  const at::Tensor centred = rows.sub(mean).where(is_ordinary, 0);
  const at::Tensor angles = at::rand({*size, 1}, dice, at::kDouble).mul_(std::numbers::pi / 2);
  const at::Tensor others = centred.index_select(0, at::randperm(*size, dice, at::kLong));
  return domain.nearest(mean.add(centred.mul(angles.cos())).add_(others.mul(angles.sin())).view_as(values));
}

}  // namespace freebench::perturb
