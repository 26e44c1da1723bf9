#include "rules/absorption.h"

#include <cmath>

#include "rules/thresholds.h"

namespace freebench::rules {

Shortfall::Shortfall(const Sample& real_before, const Sample& real_after, const Sample& twin_before,
                     const Sample& twin_after) {
  if (real_before.size() != real_after.size()) return;
  for (std::size_t i = 0; i < real_after.size(); ++i) {
    const double exact = twin_after[i] - twin_before[i];
    const double missing = exact - (real_after[i] - real_before[i]);
    if (!std::isfinite(missing)) continue;
    lost += missing * exact;
    wanted += exact * exact;
  }
}

bool is_absorbed(const UpdateTotals& totals, std::size_t sample_size, double limit) {
  const auto steps = static_cast<double>(totals.steps);
  const double chance = kChanceShortfall / std::sqrt(static_cast<double>(sample_size) * steps);
  return steps >= kLeastAbsorbingSteps && totals.shortfall.share() > std::max(limit, chance) &&
         totals.drift > kLeastTolerance;
}

bool can_never_move(double rate, const Precision& precision) {
  return rate > kLeastVariation / 2 && rate < precision.roundoff / 2;
}

bool may_hold_errors(const ErrorState& state) { return state.absolute > kMajority * state.norm; }

bool may_compensate(const ErrorState& other, const ErrorState& weight) {
  return std::abs(other.absolute - weight.absolute) < (1 - kCompensated) * weight.absolute &&
         other.norm <= weight.norm / kJump;
}

bool compensates(const Sample& others_errors, const Sample& weights_errors) {
  return others_errors.size() == weights_errors.size() &&
         std::abs(dot(weights_errors, others_errors)) > kCompensated * dot(weights_errors, weights_errors);
}

}  // namespace freebench::rules
