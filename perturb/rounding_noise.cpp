#include "perturb/rounding_noise.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <numbers>

#include "intercept/tensors.h"

namespace freebench::perturb {
namespace {

// Drawing costs more than most operators, so one pattern is repeated. Both are prime, so that nothing lines
// up.
constexpr std::int64_t kPeriod = 65521;
constexpr std::int64_t kPhaseStep = 40499;

at::Tensor has_few_bits(const at::Tensor& flat) {
  const auto lacks = [&](at::ScalarType bits, int of_fraction) {
    return flat.view(bits).bitwise_and((std::int64_t{1} << (of_fraction - 3)) - 1).eq(0);
  };
  switch (flat.scalar_type()) {
    case at::kBFloat16:
      return lacks(at::kShort, 7);
    case at::kHalf:
      return lacks(at::kShort, 10);
    case at::kFloat:
      return lacks(at::kInt, 23);
    default:
      return lacks(at::kLong, 52);
  }
}

}  // namespace

at::Tensor RoundingNoise::moved(const at::Tensor& values, at::ScalarType dtype, double size,
                                const void* owner, std::int64_t offset) {
  if (!pattern_.defined()) {
    pattern_ =
        at::empty({kPeriod}, at::kFloat)
            .uniform_(-std::numbers::sqrt3, std::numbers::sqrt3, at::detail::createCPUGenerator(seed_));
    pattern_ = pattern_.repeat({2});
  }
  const std::int64_t phase = phases_.try_emplace(owner, std::ssize(phases_) * kPhaseStep).first->second;
  const std::int64_t count = intercept::extent_of(values);
  const at::Tensor flat = intercept::plain_view(values, {count}, {1}, values.storage_offset());
  const at::Tensor noise = pattern_.narrow(0, (phase + offset) % kPeriod, std::min(count, kPeriod))
                               .to(flat.options().dtype(dtype))
                               .mul(size);
  const at::Tensor result = flat.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  const auto move = [&](std::int64_t first, std::int64_t rows, std::int64_t length) {
    const auto part = [&](const at::Tensor& each) { return each.narrow(0, first, rows * length); };
    const at::Tensor target = part(result).view({rows, length});
    target.addcmul_(target.masked_fill(has_few_bits(part(flat)).view({rows, length}), 0).nan_to_num_(0, 0, 0),
                    noise.narrow(0, 0, length));
  };
  // On a CPU the pieces stay in its cache. A device would rather have few launches.
  const std::int64_t most_rows = flat.is_cpu() ? 1 : 256;
  for (std::int64_t first = 0; first < count;) {
    const std::int64_t rows = std::clamp<std::int64_t>((count - first) / kPeriod, 1, most_rows);
    const std::int64_t length = std::min(count - first, kPeriod);
    move(first, rows, length);
    first += rows * length;
  }
  return intercept::plain_view(result, values.sizes(), values.strides(), 0);
}

}  // namespace freebench::perturb
