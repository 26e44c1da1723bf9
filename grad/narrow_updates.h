// An optimizer's step that was computed in float32, and weights and state that are kept in 16 bits.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

namespace freebench::grad {

struct UpdateNeed {
  bool is_absorbed = false;    ///< rounding to nearest drops so much of this update that it is a finding
  bool is_at_risk = false;     ///< later updates would lose a harmful share, or this one cannot tell
  bool needs_float32 = false;  ///< they would even with a bfloat16 residual
};
/// `before` is the weight in its own dtype, and `after` what the step in float32 has made of it.
FREEBENCH_API UpdateNeed need_of_weight(const at::Tensor& before, const at::Tensor& after);

/// Whether `dtype` lacks the range for a piece of an optimizer's state, or cannot follow it to `next`, which
/// is its value after one more step with no gradient.
FREEBENCH_API bool state_needs_float32(const at::Tensor& state, const at::Tensor& next, at::ScalarType dtype);

/// Writes `wide` into `weight`, and returns what the rounding dropped, in the dtype `kept`.
FREEBENCH_API at::Tensor round_and_keep_rest(const at::Tensor& weight, const at::Tensor& wide,
                                             at::ScalarType kept);

/// Writes one of the two neighbours of each value into `weight`, so that the mean is `wide`. `uniform` holds
/// draws between 0 and 1.
FREEBENCH_API void round_stochastically(const at::Tensor& weight, const at::Tensor& wide,
                                        const at::Tensor& uniform);

}  // namespace freebench::grad
