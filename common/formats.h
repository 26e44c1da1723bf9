// The formats of 8 bits or fewer, and the ways to scale a tensor into them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/precision.h"

namespace freebench {

constexpr Precision small_float(std::string_view name, double roundoff, double smallest_normal,
                                double largest) {
  return {name, roundoff, smallest_normal, largest, 0, Precision::Grid::kSmallFloat};
}

/// Its roundoff is that of a value an eighth of the way to the largest, where those of a well scaled tensor
/// lie.
constexpr Precision integer(std::string_view name, int bits) {
  const auto half = static_cast<double>(1 << (bits - 1));
  return {name, 2 / half, 1, half - 1, 0, Precision::Grid::kInteger};
}

inline constexpr Precision kE4M3 = small_float("float8_e4m3fn", 0x1p-4, 0x1p-6, 448);
inline constexpr Precision kE5M2 = small_float("float8_e5m2", 0x1p-3, 0x1p-14, 57344);
inline constexpr Precision kE4M3Fnuz = small_float("float8_e4m3fnuz", 0x1p-4, 0x1p-7, 240);
inline constexpr Precision kE5M2Fnuz = small_float("float8_e5m2fnuz", 0x1p-3, 0x1p-15, 57344);
inline constexpr Precision kE8M0 = small_float("float8_e8m0fnu", 0x1p-1, 0x1p-127, 0x1p127);
inline constexpr Precision kE2M3 = small_float("float6_e2m3fn", 0x1p-4, 1, 7.5);
inline constexpr Precision kE3M2 = small_float("float6_e3m2fn", 0x1p-3, 0x1p-2, 28);
inline constexpr Precision kE2M1 = small_float("float4_e2m1fn", 0x1p-2, 1, 6);
inline constexpr std::array kSmallFloats{&kE4M3, &kE5M2, &kE4M3Fnuz, &kE5M2Fnuz,
                                         &kE8M0, &kE2M3, &kE3M2,     &kE2M1};

inline constexpr std::array kIntegers{integer("int2", 2), integer("int3", 3),  integer("int4", 4),
                                      integer("int5", 5), integer("int6", 6),  integer("int7", 7),
                                      integer("int8", 8), integer("int16", 16)};
inline constexpr const Precision &kInt4 = kIntegers[2], &kInt8 = kIntegers[6], &kInt16 = kIntegers[7];

/// The narrowest that has so many levels, or else the widest.
inline const Precision& integer_with(double levels) {
  return *std::find_if(kIntegers.begin(), kIntegers.end() - 1,
                       [&](const Precision& each) { return levels <= 2 * (each.largest + 1); });
}

/// How one tensor is rounded. It is taken as a matrix, whose rows run along the dimension that a product sums
/// over.
struct Scaling {
  enum class Scale : std::uint8_t {
    kNone,
    kExact,       ///< the block's largest value becomes the format's
    kPowerOfTwo,  ///< as in OCP's MX formats: the largest lands in the format's last binade, and may saturate
    kFloat8,      ///< as in NVFP4: itself in e4m3, under one scale for the tensor
  };
  const Precision* format = nullptr;  ///< null leaves the tensor as it is
  Scale scale = Scale::kExact;
  std::int64_t rows = 0;  ///< of a block that shares a scale; 0 means all, like the next
  std::int64_t columns = 0;
};

/// How a module's product is lowered.
struct Recipe {
  std::string_view name;
  Scaling input;
  Scaling weight;
  Scaling gradient;  ///< of its result
};

constexpr Recipe alike(std::string_view name, Scaling scaling) { return {name, scaling, scaling, scaling}; }

inline constexpr Scaling kE4M3By128{&kE4M3, Scaling::Scale::kExact, 1, 128};
inline constexpr Scaling kInt8ByRow{&kInt8, Scaling::Scale::kExact, 1};
inline constexpr std::array kRecipes{
    alike("float16", {&kFloat16, Scaling::Scale::kNone}),
    alike("bfloat16", {&kBFloat16, Scaling::Scale::kNone}),
    Recipe{"float8_e4m3fn", {&kE4M3}, {&kE4M3}, {&kE5M2}},
    alike("float8_e5m2", {&kE5M2}),
    alike("float8_rowwise", {&kE4M3, Scaling::Scale::kExact, 1}),
    Recipe{"float8_blockwise", kE4M3By128, {&kE4M3, Scaling::Scale::kExact, 128, 128}, kE4M3By128},
    alike("mxfp8", {&kE4M3, Scaling::Scale::kPowerOfTwo, 1, 32}),
    alike("mxfp4", {&kE2M1, Scaling::Scale::kPowerOfTwo, 1, 32}),
    alike("nvfp4", {&kE2M1, Scaling::Scale::kFloat8, 1, 16}),
    Recipe{"int8", kInt8ByRow, kInt8ByRow, {}},
    Recipe{"int8_weight_only", {}, kInt8ByRow, {}},
    Recipe{"int4", {}, {&kInt4, Scaling::Scale::kExact, 1, 32}, {}},
};

/// Null if there is none.
inline const Recipe* find_recipe(std::string_view name) {
  const auto* const found = std::ranges::find(kRecipes, name, &Recipe::name);
  return found == kRecipes.end() ? nullptr : found;
}

/// The bytes of a matrix in that form, with its scales.
inline double stored_bytes(const Scaling& scaling, std::int64_t rows, std::int64_t columns) {
  const auto blocks = [](std::int64_t size, std::int64_t block) {
    return block == 0 ? 1 : (size + block - 1) / block;
  };
  const bool has_four_bits = scaling.format == &kE2M1 || scaling.format == &kInt4;
  const double of_value = has_four_bits ? 0.5 : scaling.scale == Scaling::Scale::kNone ? 2 : 1;
  const double of_scale = scaling.scale == Scaling::Scale::kNone    ? 0
                          : scaling.scale == Scaling::Scale::kExact ? 4
                                                                    : 1;
  return (of_value * static_cast<double>(rows * columns)) +
         (of_scale * static_cast<double>(blocks(rows, scaling.rows) * blocks(columns, scaling.columns)));
}

/// What scaling and rounding did to one tensor, on the program's own values.
struct QuantizationStudy {
  /// The same values, quantised in another way.
  struct Alternative {
    std::string_view name;  ///< static text, which follows "With"
    const Precision* format;
    double error;
    double flushed;  ///< the share of the values that became 0
  };
  double saturated = 0;                   ///< the share of the values beyond the range
  double overshoot = 0;                   ///< the largest value over the end of the range
  bool has_powers_of_two = false;         ///< as scales
  std::vector<Alternative> alternatives;  ///< the least change first
};

}  // namespace freebench
