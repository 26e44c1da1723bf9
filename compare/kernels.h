// The vectorised measuring kernels. No torch here: the folder kernels/ is compiled once per instruction set.
#pragma once

#include <cstdint>

#include "common/measures.h"
#include "compare/elements.h"

namespace freebench::compare {

/// Consecutive elements in host memory.
struct Run {
  const void* data;
  Element element;
};

struct PairSums {
  double error2 = 0;            ///< sum of (a - r)^2
  double reference2 = 0;        ///< sum of r^2
  double block_error2 = 0;      ///< error2 of the block where it is largest
  double block_reference2 = 0;  ///< reference2 of that block
  double along = 0;             ///< sum of (a - r) r
  double largest = 0;           ///< the largest finite |r|, whatever a is
  double subnormal = 0;         ///< pairs with 0 < |r| < tiny
  double flushed = 0;           ///< pairs with a = 0 and 0 < |r| < tiny
  double excess = 0;            ///< max of (max(A, B) - min(A, B)) / min(A, B), with A = max(|a|, floor)
  double least_product = 0;     ///< min of a b
  double worst_scaled = 0;      ///< max of |a - r| / max(|a|, 1)
  double total_scaled = 0;      ///< the sum of the same quotient, signed
  NonFinite non_finite;
};

/// For a row of slot::kCount numbers, which has no worst block.
[[gnu::always_inline]] inline PairSums sums_of_row(const double* row, double block_error2,
                                                   double block_reference2) {
  return {.error2 = row[slot::kError2],
          .reference2 = row[slot::kReference2],
          .block_error2 = block_error2,
          .block_reference2 = block_reference2,
          .along = row[slot::kAlong],
          .largest = row[slot::kLargest],
          .subnormal = row[slot::kSubnormal],
          .flushed = row[slot::kFlushed],
          .excess = row[slot::kExcess],
          .least_product = -row[slot::kOpposed],
          .worst_scaled = row[slot::kWorstScaled],
          .total_scaled = row[slot::kTotalScaled],
          .non_finite = {.nan = static_cast<std::int64_t>(row[slot::kNan]),
                         .infinite = static_cast<std::int64_t>(row[slot::kInfinite]),
                         .reference_only = static_cast<std::int64_t>(row[slot::kReferenceOnly]),
                         .shared_nan = static_cast<std::int64_t>(row[slot::kSharedNan]),
                         .shared_infinite = static_cast<std::int64_t>(row[slot::kSharedInfinite])}};
}

/// Of the finite values of one run, and counts of the others.
struct Moments {
  double max = -__builtin_huge_val();
  double min = __builtin_huge_val();
  double sum = 0;
  double squares = 0;
  std::int64_t nans = 0;
  std::int64_t above = 0;  ///< positive infinities
  std::int64_t below = 0;  ///< negative ones
};

struct Distribution {
  std::int64_t zeros = 0;
  const double* bounds = nullptr;
  std::int64_t bound_count = 0;
  std::int64_t* at_most = nullptr;  ///< one count per bound
  char* directions = nullptr;       ///< if not null, it gets x > 0 for each value, and moves on
};

/// How each finite value with a magnitude above `threshold` is moved. Both numbers are rounded to its dtype.
struct Noise {
  double threshold = 0;
  double added = 0;  ///< if 0, the last bit is flipped instead
};

/// The values of a format: neighbours lie `eps` of their binade apart, and never less than `least_step`.
struct Steps {
  float eps;
  float least_step;
  float largest;
  float beyond;  ///< what a larger magnitude becomes
};

/// Each kernel reads `count` elements once, and adds them into its last argument.
struct Kernels {
  void (*pair)(Run actual, Run reference, std::int64_t count, const PairWanted& wanted, PairSums& sums);
  void (*moments)(Run run, std::int64_t count, Moments& sums);
  void (*extremes)(Run run, std::int64_t count, Extremes& sums);
  void (*distribution)(Run run, std::int64_t count, Distribution& sums);
  void (*add_noise)(Run run, std::int64_t count, Noise noise, void* into);
  void (*round)(float* values, std::int64_t count, Steps steps);  ///< in place, with ties to even
  std::uint64_t (*checksum)(const char* bytes, std::int64_t count);
};

extern const Kernels baseline_kernels;  ///< SSE2 on x86-64, NEON on AArch64
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

}  // namespace freebench::compare
