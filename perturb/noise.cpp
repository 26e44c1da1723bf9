// The layers that move an input by about one rounding.
#include <cmath>

#include "compare/precision.h"
#include "perturb/layers.h"

namespace freebench::perturb {
namespace {

/// Adds the dtype's noise n where |x| > sqrt(n).
at::Tensor add(const at::Tensor& x) {
  const double noise = compare::precision_of(x.scalar_type()).noise;
  const at::Tensor size = x.abs();
  if (size.max().item<double>() < noise) return {};
  return x.add(x.new_full({}, noise)).where(size.gt(std::sqrt(noise)), x);
}

/// Flips the last bit where |x| is above the smallest normal number. An infinity stays: flipped, it is a NaN.
at::Tensor flip(const at::Tensor& x) {
  const compare::Precision& precision = compare::precision_of(x.scalar_type());
  const at::Tensor size = x.abs();
  if (size.max().item<double>() < precision.noise) return {};
  const at::ScalarType wide_bits = x.element_size() == 4 ? at::kInt : at::kLong;
  const at::ScalarType bits = x.element_size() == 2 ? at::kShort : wide_bits;
  const at::Tensor eligible = size.gt(precision.smallest_normal).logical_and_(size.le(precision.largest));
  return x.resolve_neg().view(bits).bitwise_xor(eligible).view(x.scalar_type());
}

}  // namespace

std::shared_ptr<const Layer> add_noise() { return std::make_shared<FirstInput>(add); }
std::shared_ptr<const Layer> bit_noise() { return std::make_shared<FirstInput>(flip); }

}  // namespace freebench::perturb
