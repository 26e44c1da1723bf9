// Moves values as a rounding would: the design card's add_noise, for a whole step.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>

namespace freebench::perturb {

/// One draw. A value's noise depends only on its owner and its position there, so all uses of it agree.
class RoundingNoise {
 public:
  explicit RoundingNoise(std::uint64_t seed) : seed_(seed) {}

  /// The values in `dtype`, each moved by a relative noise whose root mean square is `size`. Those of four
  /// bits or fewer, such as the ones of a mask, are taken as exact. `offset` is the position of the first.
  at::Tensor moved(const at::Tensor& values, at::ScalarType dtype, double size, const void* owner,
                   std::int64_t offset = 0);

 private:
  std::uint64_t seed_;
  at::Tensor pattern_;
  std::map<const void*, std::int64_t> phases_;  // by the order of first use, which is the same in every run
};

}  // namespace freebench::perturb
