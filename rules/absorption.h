// Increments that are rounded away. Such an error never jumps, so it is measured against the increment.
#pragma once

#include <numeric>
#include <vector>

#include "rules/error_state.h"

namespace freebench::rules {

/// Some of a tensor's values.
using Sample = std::vector<double>;

inline double dot(const Sample& a, const Sample& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// With d = after - before: what the program's step lacks of the twin's, along the twin's. Rounding to
/// nearest leaves no such bias unless it drops whole increments.
struct Shortfall {
  double lost = 0;    ///< <d_twin - d_real, d_twin>
  double wanted = 0;  ///< <d_twin, d_twin>

  Shortfall() = default;
  Shortfall(const Sample& real_before, const Sample& real_after, const Sample& twin_before,
            const Sample& twin_after);

  [[nodiscard]] double share() const { return wanted > 0 ? lost / wanted : 0; }
};

/// One tensor's updates so far.
struct UpdateTotals {
  Shortfall shortfall;
  double drift = 0;  ///< the losses, relative to the tensor
  std::int64_t steps = 0;
};

/// Whether more than `limit` of the updates was lost, as measured on samples of this size.
bool is_absorbed(const UpdateTotals& totals, std::size_t sample_size, double limit);

/// Whether an average that moves by this share of itself, or of its distance from a value of its own size, is
/// always rounded back; and the rate is one that would add up within a run.
bool can_never_move(double rate, const Precision& precision);

/// Whether a tensor is so far from its twin that it may consist of another's rounding errors.
bool may_hold_errors(const ErrorState& state);
/// Kahan summation keeps what a weight lost in a small second tensor. Whether `other` has the size for that,
bool may_compensate(const ErrorState& other, const ErrorState& weight);
/// and whether its errors mirror the weight's.
bool compensates(const Sample& others_errors, const Sample& weights_errors);

}  // namespace freebench::rules
