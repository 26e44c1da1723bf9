#include "compare/verification.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>

#include <cmath>

#include "compare/measures.h"
#include "compare/precision.h"

namespace freebench::compare {
namespace {

/// msprobe's, by dtype.
struct CheckerLimits {
  double small_value, small_error, relative_error, last_places, epsilon;
};

CheckerLimits checker_limits(const Precision& precision) {
  if (&precision == &kFloat16) return {0x1p-10, 0x1p-16, 0x1p-10, 1, 0x1p-23};
  if (&precision == &kBFloat16) return {0x1p-10, 1e-16, 0x1p-8, 1, 0x1p-8};
  return {0x1p-20, 0x1p-30, 0x1p-20, 32, 0x1p-52};
}

double share(double part, double whole) { return whole > 0 ? part / whole : 0; }

at::Tensor uniform(at::IntArrayRef shape, std::uint64_t seed) {
  return at::rand(shape, at::detail::createCPUGenerator(seed), at::kDouble);
}

/// Two values, of which every row begins with the one that keeps its position.
at::Tensor drawn_mask(at::IntArrayRef shape, double kept, double masked, double masked_share,
                      std::uint64_t seed) {
  const at::Tensor is_masked =
      uniform(shape, seed).lt(masked_share > 0 && masked_share <= 1 ? masked_share : 0.5);
  if (is_masked.dim() > 0) is_masked.select(-1, 0).fill_(false);
  return is_masked.new_full(shape, kept, at::kDouble).masked_fill_(is_masked, masked);
}

}  // namespace

std::array<Distance, 2> distances(const at::Tensor& actual, const at::Tensor& reference, double mask_from) {
  const at::Tensor wide = actual.to(at::kDouble);
  const at::Tensor is_mask = wide.abs()
                                 .minimum(reference.abs())
                                 .ge(mask_from)
                                 .logical_and_(wide.eq(reference.to(actual.dtype()).to(at::kDouble)));
  const at::Tensor kept = wide.masked_fill(is_mask, 0);
  const at::Tensor exact = reference.to(at::kDouble).masked_fill(is_mask, 0);
  return {distance(kept, exact), distance(kept, exact.to(actual.dtype()).to(at::kDouble))};
}

CheckerColumns checker_columns(const at::Tensor& actual, const at::Tensor& reference) {
  const auto count = static_cast<double>(actual.numel());
  if (!actual.is_floating_point()) {
    CheckerColumns columns;
    columns.fill(NAN);
    columns[kUnequalColumn] = share(actual.ne(reference).sum().item<double>(), count);
    return columns;
  }
  const Precision& precision = format_of(actual.scalar_type());
  const CheckerLimits limits = checker_limits(precision);
  const auto dense = [](const at::Tensor& each) { return each.to(at::kDouble).contiguous(); };
  const std::array tensors{dense(actual), dense(reference), dense(reference.to(actual.dtype()))};
  const auto* const as = tensors[0].const_data_ptr<double>();
  const auto* const rs = tensors[1].const_data_ptr<double>();
  const auto* const roundeds = tensors[2].const_data_ptr<double>();

  double worst = 0, unequal = 0, higher = 0, squares = 0, small = 0, small_off = 0, normal = 0,
         normal_off = 0;
  double worst_relative = 0, relatives = 0, non_finite = 0, non_finite_off = 0, worst_places = 0, places = 0,
         places_off = 0;
  std::array<double, 3> within{};
  for (std::int64_t i = 0; i < actual.numel(); ++i) {
    const double a = as[i], r = rs[i], rounded = roundeds[i];
    const bool is_equal = a == rounded || (std::isnan(a) && std::isnan(rounded));
    unequal += static_cast<double>(!is_equal);
    if (!std::isfinite(a) || !std::isfinite(rounded)) {
      ++non_finite;
      non_finite_off += static_cast<double>(!is_equal);
      for (double& each : within) each += static_cast<double>(is_equal);
      continue;
    }
    const double gap = std::abs(a - r);
    const double relative = gap / (std::abs(r) + limits.epsilon);
    worst = std::max(worst, gap);
    squares += gap * gap;
    higher += static_cast<double>(a > rounded) - static_cast<double>(a < rounded);
    within[0] += static_cast<double>(relative < 1e-2);
    within[1] += static_cast<double>(relative < 1e-3);
    within[2] += static_cast<double>(relative < 1e-4);
    if (std::abs(r) <= limits.small_value) {
      ++small;
      small_off += static_cast<double>(gap > limits.small_error);
    } else {
      ++normal;
      normal_off += static_cast<double>(relative > limits.relative_error);
      worst_relative = std::max(worst_relative, relative);
      relatives += relative;
    }
    const int exponent = r == 0 ? 0 : std::ilogb(std::max(std::abs(r), precision.smallest_normal));
    const double last_places = gap / std::ldexp(2 * precision.roundoff, exponent);
    worst_places = std::max(worst_places, last_places);
    places += last_places;
    places_off += static_cast<double>(last_places > limits.last_places);
  }
  const Distance apart = distance(tensors[0], tensors[1]);
  const double r2 = apart.reference * apart.reference;
  const double norms = std::sqrt(r2 * (r2 + (2 * apart.along) + (apart.error * apart.error)));
  return {norms > 0 ? std::clamp((r2 + apart.along) / norms, -1.0, 1.0) : NAN,
          non_finite_off > 0 ? HUGE_VAL : worst,
          share(within[0], count),
          share(within[1], count),
          share(within[2], count),
          share(unequal, count),
          share(std::abs(higher), count),
          std::sqrt(share(squares, count - non_finite)),
          share(small_off, small),
          worst_relative,
          share(relatives, normal),
          share(non_finite_off, non_finite),
          share(normal_off, normal),
          share(small_off, small),
          worst_places,
          share(places, count),
          share(places_off, count)};
}

at::Tensor nudged(const at::Tensor& tensor, const Precision& precision, std::uint64_t seed) {
  return uniform(tensor.sizes(), seed)
      .sub_(0.5)
      .mul_(2 * precision.roundoff)
      .add_(1)
      .mul_(tensor.to(at::kDouble));
}

at::Tensor drawn(at::IntArrayRef shape, at::ScalarType dtype, Recorded recorded, double mask_from,
                 std::uint64_t seed) {
  const auto [max, min, mean, norm] = recorded;
  const std::int64_t count = c10::multiply_integers(shape);
  if (count == 0 || max == min) return uniform(shape, seed).fill_(max).to(dtype);
  if (dtype == at::kBool) return drawn_mask(shape, 1, 0, 1 - mean, seed).to(dtype);
  if (c10::isFloatingType(dtype) && min <= -mask_from && max == 0)
    return drawn_mask(shape, 0, min, mean / min, seed).to(dtype);

  const double high = std::isfinite(max) ? max : std::max(std::isfinite(min) ? min + 1 : 1, 1.0);
  const double low = min > -mask_from ? min : std::min(-high, high - 1);
  at::Tensor values;
  if (c10::isFloatingType(dtype)) {
    const double centre = mean >= low && mean <= high ? mean : (low / 2) + (high / 2);
    const double variance = (norm * norm / static_cast<double>(count)) - (centre * centre);
    const double spread = variance > 0 && std::isfinite(variance) ? std::sqrt(variance) : (high - low) / 6;
    values = at::randn(shape, at::detail::createCPUGenerator(seed), at::kDouble)
                 .mul_(spread)
                 .add_(centre)
                 .clamp_(low, high);
  } else {
    // A negative index or label is mostly one special number.
    const double first = c10::elementSize(dtype) > 2 && low < 0 && high > 0 ? 0 : low;
    values = uniform(shape, seed).mul_(high - first + 1).floor_().add_(first);
  }
  values.view(-1)[count - 1] = high;
  values.view(-1)[0] = low;
  return values.to(dtype);
}

at::Tensor stands_apart(const at::Tensor& tensor) {
  const Rest rest = distance(tensor, tensor).rest;
  return tensor.abs().lt(rest.count > 0 ? rest.bound : HUGE_VAL).logical_not_();
}

}  // namespace freebench::compare
