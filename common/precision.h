// The floating formats that freebench measures.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace freebench {

struct Precision {
  enum class Grid : std::uint8_t { kWide, kSmallFloat, kInteger };
  std::string_view name;
  double roundoff;  ///< u: the largest relative error of one rounding
  double smallest_normal;
  double largest;
  double noise;  ///< what add_noise adds; its square root is the floor of msprobe's ratio
  Grid grid = Grid::kWide;

  /// Whether it has so few bits that values must be scaled to fit; see common/formats.h.
  [[nodiscard]] constexpr bool is_quantized() const { return grid != Grid::kWide; }
};

/// The first four are in the order of compare::Element. They are compared by address.
inline constexpr std::array kPrecisions{
    Precision{"float16", 0x1p-11, 0x1p-14, 65504, 1e-6},
    Precision{"bfloat16", 0x1p-8, 0x1p-126, 0x1.fep127, 1e-4},
    Precision{"float32", 0x1p-24, 0x1p-126, 0x1.fffffep127, 1e-8},
    Precision{"float64", 0x1p-53, 0x1p-1022, 0x1.fffffffffffffp1023, 1e-16},
    Precision{"tfloat32", 0x1p-11, 0x1p-126, 0x1.fffffep127, 1e-8},  // what tensor cores make of float32
};
inline constexpr const Precision &kFloat16 = kPrecisions[0], &kBFloat16 = kPrecisions[1],
                                 &kFloat32 = kPrecisions[2], &kFloat64 = kPrecisions[3],
                                 &kTFloat32 = kPrecisions[4];

/// The one with the larger roundoff; either may be null.
inline const Precision* coarser(const Precision* a, const Precision* b) {
  if (a == nullptr || b == nullptr) return a == nullptr ? b : a;
  return a->roundoff >= b->roundoff ? a : b;
}

}  // namespace freebench
