// The arithmetic on single values that the CPU's kernels and the CUDA kernels share. NVRTC compiles it, so it
// includes nothing.
#pragma once

#ifdef __CUDACC__
#define FREEBENCH_ANYWHERE __host__ __device__ __forceinline__
#define FREEBENCH_UNROLL _Pragma("unroll")
#else
#define FREEBENCH_ANYWHERE [[gnu::always_inline]] inline
#define FREEBENCH_UNROLL
#endif

namespace freebench::compare {

enum class Element : unsigned char { kFloat16, kBFloat16, kFloat32, kFloat64 };

/// The elements whose error is also judged by itself.
inline constexpr long kBlock = 512;

/// A float32 sum of squares is trusted from here up: what underflowed in it cannot matter.
inline constexpr double kLeastFloatSquares = 1e-28;

/// What one pass over a pair measures beside its distance.
struct PairWanted {
  double tiny = 0;         ///< the smallest normal number of actual's dtype
  double ratio_floor = 0;  ///< above 0, it asks for the ratio
  bool scaled_error = false;
};

/// Where each number of PairSums lies in a row. Those before kLargest are sums, and the others maxima.
namespace slot {
enum : unsigned char {
  kError2,
  kReference2,
  kAlong,
  kTotalScaled,
  kSubnormal,
  kFlushed,
  kNan,
  kInfinite,
  kReferenceOnly,
  kSharedNan,
  kSharedInfinite,
  kLargest,
  kExcess,
  kOpposed,  ///< of -a r
  kWorstScaled,
  kCount,
};
}  // namespace slot

template <class T>
FREEBENCH_ANYWHERE T magnitude(T x) {
  return x < 0 ? -x : x;
}

template <class T>
FREEBENCH_ANYWHERE T larger(T a, T b) {
  return a < b ? b : a;
}

FREEBENCH_ANYWHERE bool is_finite(double x) { return magnitude(x) <= 0x1.fffffffffffffp1023; }

template <class T>
FREEBENCH_ANYWHERE void add_finite_pair(T a, T r, const PairWanted& wanted, T* row) {
  const T difference = a - r;
  const T size = magnitude(r);
  const bool is_subnormal = size > 0 && size < static_cast<T>(wanted.tiny);
  row[slot::kError2] += difference * difference;
  row[slot::kReference2] += r * r;
  row[slot::kAlong] += difference * r;
  row[slot::kSubnormal] += is_subnormal ? 1 : 0;
  row[slot::kFlushed] += is_subnormal && a == 0 ? 1 : 0;
  row[slot::kLargest] = larger(row[slot::kLargest], size);
  if (wanted.ratio_floor > 0) {
    const T x = larger(magnitude(a), static_cast<T>(wanted.ratio_floor));
    const T y = larger(size, static_cast<T>(wanted.ratio_floor));
    row[slot::kExcess] = larger(row[slot::kExcess], magnitude(x - y) / (x < y ? x : y));
    row[slot::kOpposed] = larger(row[slot::kOpposed], -a * r);
  }
  if (wanted.scaled_error) {
    const T scaled = difference / larger(magnitude(a), T{1});
    row[slot::kTotalScaled] += scaled;
    row[slot::kWorstScaled] = larger(row[slot::kWorstScaled], magnitude(scaled));
  }
}

/// A pair that is not finite is counted, and left out of the sums.
FREEBENCH_ANYWHERE void add_pair(double a, double r, const PairWanted& wanted, double* row) {
  if (is_finite(a) && is_finite(r)) return add_finite_pair(a, r, wanted, row);
  if (a != a) {
    row[slot::kNan] += r == r ? 1 : 0;
    row[slot::kSharedNan] += r != r ? 1 : 0;
  } else if (!is_finite(a)) {
    row[slot::kInfinite] += a != r ? 1 : 0;
    row[slot::kSharedInfinite] += a == r ? 1 : 0;
  } else {
    row[slot::kReferenceOnly] += 1;
  }
  if (is_finite(r)) row[slot::kLargest] = larger(row[slot::kLargest], magnitude(r));
}

/// A device's checksum is the sum of each word times the weights of its place in a line and of that line.
/// They are odd, so no change of one word goes unseen.
inline constexpr long kChecksumLine = 2048;

FREEBENCH_ANYWHERE unsigned checksum_weight(unsigned position) {
  const unsigned mixed = (position + 1) * 0x9E3779B1U;
  return ((mixed ^ (mixed >> 15)) * 0x85EBCA6BU) | 1U;
}

}  // namespace freebench::compare
