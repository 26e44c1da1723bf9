// The layers that move an input by about one rounding.
#include <cmath>

#include "compare/precision.h"
#include "perturb/layers.h"

namespace freebench::perturb {
namespace {

Altered moved_by(const at::Tensor& x, compare::Noise noise, compare::Readout* readout) {
  auto [moved, change] = compare::with_noise(x, noise, readout);
  return {.tensor = std::move(moved),
          .change = std::move(change),
          .least = compare::precision_of(x.scalar_type()).noise};
}

/// Adds the dtype's noise n where |x| > sqrt(n).
Altered add(const at::Tensor& x, compare::Readout* readout) {
  const double noise = compare::precision_of(x.scalar_type()).noise;
  return moved_by(x, {.threshold = std::sqrt(noise), .added = noise}, readout);
}

/// Flips the last bit where |x| is above the smallest normal number. An infinity stays: flipped, it is a NaN.
Altered flip(const at::Tensor& x, compare::Readout* readout) {
  return moved_by(x, {.threshold = compare::precision_of(x.scalar_type()).smallest_normal}, readout);
}

const bool kAddNoise = add_layer("add_noise", std::make_shared<FirstInput>(add));
const bool kBitNoise = add_layer("bit_noise", std::make_shared<FirstInput>(flip));

}  // namespace
}  // namespace freebench::perturb
