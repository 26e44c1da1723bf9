// What the host passes to the kernels of kernels.cu.
#pragma once

#include "compare/elements.h"

namespace freebench::compare::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;
inline constexpr int kMostDims = 6;

struct Side {
  const void* data;
  Element element;
  long strides[kMostDims];
};

struct PairArguments {
  Side actual;
  Side reference;
  long sizes[kMostDims];  ///< innermost first
  int dims;               ///< 0 if both sides are consecutive, and aligned to 16 bytes
  long count;
  PairWanted wanted;
  /// Zeros: slot::kCount sums, then one word for the worst block. Its upper half is the upper half of that
  /// block's squared error, and its lower half that of its squared reference.
  double* row;
};

struct ChecksumArguments {
  const short* words;  ///< aligned to 16 bytes
  long count;
  long lines_per_sum;
  unsigned* sums;  ///< zeros
};

}  // namespace freebench::compare::cuda
