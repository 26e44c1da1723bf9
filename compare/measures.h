// Tensors in, numbers out. Each measure is one pass over two tensors of one shape, in any of the four
// floating dtypes, with any strides. The tensors may be on different devices.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/kernels.h"
#include "compare/route.h"

namespace freebench::compare {

/// Pairs where one side is NaN or infinite and the other is not the same.
inline std::int64_t mismatches(const NonFinite& counts) {
  return counts.nan + counts.infinite + counts.reference_only;
}

struct Ratio {
  /// max of A/B and B/A, less 1, with A = max(|a|, floor) and B likewise; infinite if `non_finite` has a
  /// mismatch.
  double excess;
  bool sign_flipped;  ///< some a b < -floor^2
  NonFinite non_finite;
};
Ratio ratio(const at::Tensor& actual, const at::Tensor& reference, double floor,
            Route route = default_route());

/// The error (a - r) / max(|a|, 1): absolute below 1, relative above.
struct ScaledError {
  double worst;  ///< its largest magnitude; infinite if `non_finite` has a mismatch
  double mean;   ///< its mean, signed
  NonFinite non_finite;
};
ScaledError scaled_error(const at::Tensor& actual, const at::Tensor& reference,
                         Route route = default_route());

/// L2 norms over the finite pairs.
struct Distance {
  std::int64_t count = 0;
  double error = 0;      ///< |a - r|
  double reference = 0;  ///< |r|
  /// The relative error of the block with the largest error, against its own norm or the average block's,
  /// whichever is larger. It shows a few ruined rows that the whole norm hides.
  double worst_block = 0;
  double along = 0;            ///< <a - r, r>
  double largest = 0;          ///< max of |r|
  std::int64_t subnormal = 0;  ///< r is below the normal range of a's dtype, but not zero
  std::int64_t flushed = 0;    ///< and a is zero
  NonFinite non_finite;

  /// error / reference; 0 if there is no error.
  [[nodiscard]] double relative() const { return error == 0 ? 0 : error / reference; }
};
Distance distance(const at::Tensor& actual, const at::Tensor& reference, Route route = default_route());

}  // namespace freebench::compare
