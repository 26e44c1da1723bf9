// From torch's dtypes to the formats that freebench measures, and back.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <stdexcept>

#include "common/formats.h"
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

/// The format in which a tensor holds values: that of a quantised one too. Wider integers count as float32.
inline const Precision& format_of(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat8_e4m3fn:
      return kE4M3;
    case c10::kFloat8_e5m2:
      return kE5M2;
    case c10::kFloat8_e4m3fnuz:
      return kE4M3Fnuz;
    case c10::kFloat8_e5m2fnuz:
      return kE5M2Fnuz;
    case c10::kFloat8_e8m0fnu:
      return kE8M0;
    case c10::kChar:
    case c10::kByte:
      return kInt8;
    default:
      return c10::isIntegralType(dtype, /*includeBool=*/false) ? kFloat32 : precision_of(dtype);
  }
}

inline c10::ScalarType dtype_of(const Precision& precision) {
  return &precision == &kTFloat32 ? c10::kFloat : kDtypes.at(&precision - kPrecisions.data());
}
inline Element element_of(c10::ScalarType dtype) {
  return static_cast<Element>(&precision_of(dtype) - kPrecisions.data());
}

}  // namespace freebench::compare
