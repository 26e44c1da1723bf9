// Tensors in, numbers out. All measures come from one pass over two tensors of one shape, in any of the four
// floating dtypes, with any strides. The tensors may be on different devices.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/kernels.h"
#include "compare/readout.h"
#include "compare/route.h"

namespace freebench::compare {

/// Pairs where one side is NaN or infinite and the other is not the same.
inline std::int64_t mismatches(const NonFinite& counts) {
  return counts.nan + counts.infinite + counts.reference_only;
}

/// L2 norms over the finite pairs.
struct Distance {
  std::int64_t count = 0;
  double error = 0;      ///< |a - r|
  double reference = 0;  ///< |r|
  /// The relative error of the block with the largest error, against its own norm or the average block's,
  /// whichever is larger. It shows a few ruined rows that the whole norm hides.
  double worst_block = 0;
  double along = 0;            ///< <a - r, r>
  double largest = 0;          ///< the largest finite |r|
  std::int64_t subnormal = 0;  ///< r is below the normal range of a's dtype, but not zero
  std::int64_t flushed = 0;    ///< and a is zero
  NonFinite non_finite;

  /// error / reference; 0 if there is no error.
  [[nodiscard]] double relative() const { return error == 0 ? 0 : error / reference; }
};
struct Ratio {
  /// max of A/B and B/A, less 1, with A = max(|a|, floor) and B likewise; infinite if there is a mismatch.
  double excess = 0;
  bool sign_flipped = false;  ///< some a b < -floor^2
};

/// The error (a - r) / max(|a|, 1): absolute below 1, relative above.
struct ScaledError {
  double worst = 0;  ///< its largest magnitude; infinite if there is a mismatch
  double mean = 0;   ///< its mean, signed
};

struct Measures {
  Distance distance;
  Ratio ratio;  ///< only if it was wanted, like the next
  ScaledError scaled_error;
};

/// With a `readout`, what a device measures stays there until that is read. `wanted.tiny` is filled in.
Later<Measures> measure(const at::Tensor& actual, const at::Tensor& reference, PairWanted wanted = {},
                        Readout* readout = nullptr, Route route = default_route());

inline Distance distance(const at::Tensor& actual, const at::Tensor& reference,
                         Route route = default_route()) {
  return measure(actual, reference, {}, nullptr, route)->distance;
}

/// A copy of a tensor with noise, and its measures against that tensor, from one pass.
std::pair<at::Tensor, Later<Measures>> with_noise(const at::Tensor& tensor, Noise noise,
                                                  Readout* readout = nullptr, Route route = default_route());

}  // namespace freebench::compare
