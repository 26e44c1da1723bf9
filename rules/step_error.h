// How far some tensors of a step, such as its gradients, are from those of the wide run. The report, `rescue`
// and `advise` all measure by it.
#pragma once

#include <span>

#include "rules/runs.h"

namespace freebench::rules {

/// All of them as one vector: sqrt(sum |x - wide|^2 / sum |wide|^2); or the error of one's ordinary values,
/// if huge ones hide that. See Note [Huge values]. It is infinite once one of them is.
struct StepError {
  double squares = 0;    ///< of the distances
  double reference = 0;  ///< the wide tensors' own squares
  double count = 0;
  double of_rest = 0;
  bool is_measured = false;

  void add(double distance, double norm, std::int64_t values, double rest = 0) {
    squares += distance * distance;
    reference += norm * norm;
    count += static_cast<double>(values);
    of_rest = std::max(of_rest, rest);
    is_measured = true;
  }
  void add(const Distance& each) {
    add(mismatches(each.non_finite) > 0 ? HUGE_VAL : each.error, each.reference, each.count,
        each.rest.relative());
  }

  [[nodiscard]] std::optional<double> relative() const {
    if (!is_measured) return std::nullopt;
    return std::max(of_rest, squares == 0 ? 0 : std::sqrt(squares / reference));
  }
  /// The root mean square of the wide values.
  [[nodiscard]] double typical() const { return count > 0 ? std::sqrt(reference / count) : 0; }
};

inline StepError step_error(std::span<const Distance> tensors) {
  StepError whole;
  for (const Distance& each : tensors) whole.add(each);
  return whole;
}

}  // namespace freebench::rules
