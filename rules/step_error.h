// How far some tensors of a step, such as its gradients, are from those of the wide run. The report, `rescue`
// and `advise` all measure by it.
#pragma once

#include <span>
#include <vector>

#include "rules/runs.h"

namespace freebench::rules {

/// All of them as one vector: sqrt(sum |x - wide|^2 / sum |wide|^2); or the error of one's ordinary values,
/// if huge ones hide that. See Note [Huge values]. It is infinite once one of them is.
struct StepError {
  double squares = 0;    ///< of the distances
  double reference = 0;  ///< the wide tensors' own squares
  double of_rest = 0;
  bool is_measured = false;

  void add(double distance, double norm, double rest = 0) {
    squares += distance * distance;
    reference += norm * norm;
    of_rest = std::max(of_rest, rest);
    is_measured = true;
  }
  void add(const Distance& each) {
    add(mismatches(each.non_finite) > 0 ? HUGE_VAL : each.error, each.reference, each.rest.relative());
  }

  [[nodiscard]] std::optional<double> relative() const {
    if (!is_measured) return std::nullopt;
    return std::max(of_rest, squares == 0 ? 0 : std::sqrt(squares / reference));
  }
};

inline StepError step_error(std::span<const Distance> tensors) {
  StepError whole;
  for (const Distance& each : tensors) whole.add(each);
  return whole;
}

/// The root mean square of the wide values in the middle one of the tensors, so that a huge one hides no
/// other.
inline double typical_size(std::span<const Distance> tensors) {
  std::vector<double> sizes;
  for (const Distance& each : tensors) {
    if (each.reference > 0) sizes.push_back(each.reference / std::sqrt(static_cast<double>(each.count)));
  }
  std::ranges::sort(sizes);
  return sizes.empty() ? 0 : sizes[sizes.size() / 2];
}

}  // namespace freebench::rules
