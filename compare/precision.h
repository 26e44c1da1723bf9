// From torch's dtypes to the formats that freebench measures, and back.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <stdexcept>

#include "common/precision.h"
#include "compare/kernels.h"

namespace freebench::compare {

/// In the order of kPrecisions.
inline constexpr std::array kDtypes{c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble};

/// Null for any other dtype.
inline const Precision* find_precision(c10::ScalarType dtype) {
  const std::size_t index = std::ranges::find(kDtypes, dtype) - kDtypes.begin();
  return index < kDtypes.size() ? &kPrecisions[index] : nullptr;
}

inline const Precision& precision_of(c10::ScalarType dtype) {
  if (const Precision* precision = find_precision(dtype)) return *precision;
  throw std::invalid_argument(c10::str("expected float16, bfloat16, float32 or float64, got ", dtype));
}

inline c10::ScalarType dtype_of(const Precision& precision) {
  return &precision == &kTFloat32 ? c10::kFloat : kDtypes.at(&precision - kPrecisions.data());
}
inline Element element_of(c10::ScalarType dtype) {
  return static_cast<Element>(&precision_of(dtype) - kPrecisions.data());
}

}  // namespace freebench::compare
