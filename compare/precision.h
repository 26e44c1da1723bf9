// The dtypes that freebench measures, and their constants.
#pragma once

#include <c10/core/ScalarType.h>

#include <string_view>

#include "compare/kernels.h"

namespace freebench::compare {

struct Precision {
  c10::ScalarType dtype;
  Element element;
  std::string_view name;
  double noise;          ///< what add_noise adds; its square root is the ratio's floor
  double ratio_limit;    ///< the largest ratio that passes
  double cpu_tolerance;  ///< the largest scaled error against the CPU that passes
  double roundoff = 0;   ///< u: the largest relative error of one rounding
  double smallest_normal = 0;
  double largest = 0;
};

/// Null for any dtype but float16, bfloat16, float32 and float64.
const Precision* find_precision(c10::ScalarType dtype);

/// Throws std::invalid_argument where find_precision gives null.
const Precision& precision_of(c10::ScalarType dtype);

/// The one with the larger roundoff; either may be null.
const Precision* coarser(const Precision* a, const Precision* b);

}  // namespace freebench::compare
