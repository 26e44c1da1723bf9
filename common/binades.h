// Note [Huge values]
// A few huge values, such as masks, have nearly all of a tensor's norm, and would hide any error of the rest.
// So a distance is also taken over the rest alone. Large values stand apart if they are a minority that
// reaches several binades above the rest, or constants with several empty binades below them.
#pragma once

#include <array>

#include "common/measures.h"

namespace freebench {

/// Smaller values never stand apart: the peak of a softmax is no mask.
inline constexpr double kLeastHuge = 256;

/// The finite pairs of two tensors, by the binade of their larger magnitude. All that lie beyond float32's
/// exponents count as in its first or last, and pairs of zeros are left out.
struct Binades {
  static constexpr int kLowest = -126;
  static constexpr int kCount = 254;

  /// In units of the binade's least value.
  struct Sums {
    double count = 0;
    double reference = 0;   ///< of |r|
    double reference2 = 0;  ///< of r^2
    double error2 = 0;      ///< of (a - r)^2
  };
  std::array<Sums, kCount> sums;
};

void merge(Binades& into, const Binades& more);

/// `count` is that of all pairs.
Rest rest_of(const Binades& binades, std::int64_t count);

}  // namespace freebench
