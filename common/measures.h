// The numbers that compare/ measures and rules/ judges. `a` is the program's value, and `r` its reference.
#pragma once

#include <cstdint>

namespace freebench {

/// The pairs in which either side is NaN or infinite. Every measure counts them and leaves them out of its
/// sums.
struct NonFinite {
  std::int64_t nan = 0;             ///< actual is NaN, the reference is not
  std::int64_t infinite = 0;        ///< actual is infinite, the reference is something else
  std::int64_t reference_only = 0;  ///< actual is finite, the reference is not
  std::int64_t shared_nan = 0;
  std::int64_t shared_infinite = 0;
};

/// Pairs where one side is NaN or infinite and the other is not the same.
inline std::int64_t mismatches(const NonFinite& counts) {
  return counts.nan + counts.infinite + counts.reference_only;
}

/// What is left of a distance without the values that stand apart. See Note [Huge values].
struct Rest {
  std::int64_t count = 0;  ///< 0 if none stand apart
  double error = 0;
  double reference = 0;
  double bound = 0;  ///< the magnitude from which they do

  /// 0 also if the rest is zero but for rounding, as beside the diagonal of a scaled identity: its reference
  /// is then the wide run's own rounding, which is thousands of times finer.
  [[nodiscard]] double relative() const {
    return error == 0 || error > 1000 * reference ? 0 : error / reference;
  }
};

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
  Rest rest;

  /// error / reference, or the same of the rest if that is larger; 0 if there is no error.
  [[nodiscard]] double relative() const {
    const double whole = error == 0 ? 0 : error / reference;
    return rest.relative() > 0 && !(whole >= rest.relative()) ? rest.relative() : whole;
  }
  /// For holding it against an error that is reckoned for all values, such as that of a format.
  [[nodiscard]] Distance of_whole() const {
    Distance whole = *this;
    whole.rest = {};
    return whole;
  }
  /// Itself if no values stand apart.
  [[nodiscard]] Distance of_rest() const {
    if (rest.count == 0) return *this;
    return {.count = rest.count, .error = rest.error, .reference = rest.reference, .non_finite = non_finite};
  }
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

/// How far a tensor's values reach from zero, each way. Infinities count; a NaN may hide all others.
struct Extremes {
  double above = 0;
  double below = 0;  ///< a magnitude too
  bool has_nan = false;
};

/// What a sum over ranks did to one rank's share.
struct ReductionLoss {
  /// Infinite results whose share was finite, and large enough that so many of its size overflow.
  double overflowed = 0;
  /// The part of the share's sum of squares that lies in values below half a unit in the sum's last place.
  double absorbed = 0;
  double share_norm = 0;
  double sum_norm = 0;  ///< both over the finite values
};

}  // namespace freebench
