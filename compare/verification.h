// The numbers behind `freebench verify`. Tensors are on the CPU.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

#include <array>

#include "common/measures.h"
#include "common/precision.h"

namespace freebench::compare {

/// Of a floating result from its float64 reference, and from that as its own dtype would round it. Values
/// that are beyond `mask_from` on both sides are left out.
FREEBENCH_API std::array<Distance, 2> distances(const at::Tensor& actual, const at::Tensor& reference,
                                                double mask_from);

/// The columns of msprobe's accuracy_checking_details, in its order, from the cosine to the share of large
/// errors in units of the last place. NaN stands for one that does not apply.
using CheckerColumns = std::array<double, 17>;
inline constexpr std::size_t kUnequalColumn = 5;  ///< the share of values that are not the rounded reference
FREEBENCH_API CheckerColumns checker_columns(const at::Tensor& actual, const at::Tensor& reference);

/// A float64 copy in which each finite value has moved by up to one rounding of `precision`.
FREEBENCH_API at::Tensor nudged(const at::Tensor& tensor, const Precision& precision, std::uint64_t seed);

/// What a dump says of a tensor. One that it lacks is NaN.
struct Recorded {
  double max, min, mean, norm;
};
/// Random values that reach the recorded extremes and come near the mean and the norm.
FREEBENCH_API at::Tensor drawn(at::IntArrayRef shape, at::ScalarType dtype, Recorded recorded,
                               double mask_from, std::uint64_t seed);

/// Which of its values are not finite, or are huge beside the rest. See Note [Huge values].
FREEBENCH_API at::Tensor stands_apart(const at::Tensor& tensor);

}  // namespace freebench::compare
