// The vectorised measuring kernels. No torch here: kernels.cpp is compiled once per instruction set.
#pragma once

#include <cstdint>

namespace freebench::compare {

enum class Element : std::uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

/// Consecutive elements in host memory.
struct Run {
  const void* data;
  Element element;
};

/// The pairs in which either side is NaN or infinite. Every measure counts them and leaves them out of its
/// sums.
struct NonFinite {
  std::int64_t nan = 0;             ///< actual is NaN, the reference is not
  std::int64_t infinite = 0;        ///< actual is infinite, the reference is something else
  std::int64_t reference_only = 0;  ///< actual is finite, the reference is not
  std::int64_t shared_nan = 0;
  std::int64_t shared_infinite = 0;
};

struct RatioSums {
  double excess = 0;         ///< max of (max(A, B) - min(A, B)) / min(A, B), with A = max(|a|, floor)
  double least_product = 0;  ///< min of a b
  NonFinite non_finite;
};

struct ScaledErrorSums {
  double worst = 0;  ///< max of |a - r| / max(|a|, 1)
  double total = 0;  ///< the sum of the same quotient, signed
  NonFinite non_finite;
};

struct DistanceSums {
  double error2 = 0;            ///< sum of (a - r)^2
  double reference2 = 0;        ///< sum of r^2
  double block_error2 = 0;      ///< error2 of the block where it is largest
  double block_reference2 = 0;  ///< reference2 of that block
  double along = 0;             ///< sum of (a - r) r
  double largest = 0;           ///< max of |r|
  double subnormal = 0;         ///< pairs with 0 < |r| < tiny
  double flushed = 0;           ///< pairs with a = 0 and 0 < |r| < tiny
  NonFinite non_finite;
};

/// Of one run. If there are NaNs, `max` and `min` mean nothing.
struct ValueSums {
  double max = 0;
  double min = 0;
  double squares = 0;
  std::int64_t zeros = 0;
  std::int64_t nans = 0;
  const double* bounds = nullptr;
  std::int64_t bound_count = 0;
  std::int64_t* at_most = nullptr;  ///< one count per bound
  char* directions = nullptr;       ///< if not null, it gets x > 0 for each value, and moves on
};

/// Elements that a kernel holds at once; also the block of DistanceSums.
inline constexpr std::int64_t kBlock = 512;

/// Each kernel reads `count` pairs once and adds them into `sums`.
struct Kernels {
  void (*ratio)(Run actual, Run reference, std::int64_t count, double floor, RatioSums& sums);
  void (*scaled_error)(Run actual, Run reference, std::int64_t count, ScaledErrorSums& sums);
  void (*distance)(Run actual, Run reference, std::int64_t count, double tiny, DistanceSums& sums);
  void (*values)(Run run, std::int64_t count, ValueSums& sums);
  std::uint64_t (*checksum)(const char* bytes, std::int64_t count);
};

extern const Kernels baseline_kernels;  ///< SSE2 on x86-64, NEON on AArch64
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

}  // namespace freebench::compare
