#include <freebench/deviation.h>

#include <cmath>
#include <limits>
#include <stdexcept>

#include "compare/tolerance.h"
#include "intercept/aside.h"

namespace freebench {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// A tensor whose values are this much smaller than is typical is zero but for rounding, like a bias before a
/// norm.
constexpr double kNextToNothing = 1e-3;

/// Nothing if the two lists differ in more than their values.
std::optional<std::vector<compare::Distance>> distances(const Tensors& actual, const Tensors& wide,
                                                        Deviation& deviation) {
  if (actual.size() != wide.size()) return std::nullopt;
  std::vector<compare::Distance> all(actual.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (actual[i].defined() != wide[i].defined()) return std::nullopt;
    if (!actual[i].defined()) continue;
    if (actual[i].sizes() != wide[i].sizes()) return std::nullopt;
    all[i] = compare::distance(actual[i], wide[i]);
    if (compare::mismatches(all[i].non_finite) > 0) return std::nullopt;
    deviation.identical = deviation.identical && all[i].error == 0;
  }
  return all;
}

/// The root mean square of all reference values.
double typical(const std::vector<compare::Distance>& all) {
  double squares = 0;
  double count = 0;
  for (const compare::Distance& each : all) {
    squares += each.reference * each.reference;
    count += static_cast<double>(each.count);
  }
  return count > 0 ? std::sqrt(squares / count) : 0;
}

double worst_error(const Tensors& actual, const Tensors& wide, bool share_a_scale, Deviation& deviation) {
  const auto all = distances(actual, wide, deviation);
  if (!all) return kInfinity;
  const double size = share_a_scale ? typical(*all) : 0;
  double worst = 0;
  for (const compare::Distance& each : *all) {
    const double scale = size * std::sqrt(static_cast<double>(each.count));
    worst = std::max(worst, each.reference < kNextToNothing * scale ? each.error / scale : each.relative());
  }
  return worst;
}

double worst_shortfall(const StepValues& actual, const StepValues& wide, Deviation& deviation) {
  const auto apart = distances(actual.weights_after, wide.weights_after, deviation);
  Deviation unused;
  const auto made = distances(actual.weights_after, actual.weights_before, unused);
  const auto wanted = distances(wide.weights_after, wide.weights_before, unused);
  if (!apart) return kInfinity;
  if (!made || !wanted) return 0;  // both runs have the same NaNs
  const auto gradients =
      distances(wide.gradients, wide.gradients, unused).value_or(std::vector<compare::Distance>());
  const double typical_gradient = typical(gradients);
  double worst = 0;
  for (std::size_t i = 0; i < apart->size(); ++i) {
    const double step = (*wanted)[i].error;
    // An optimizer may scale a gradient of pure noise up to a full step; and float32 loses decays that nobody
    // misses.
    const bool is_noise = i < gradients.size() &&
                          gradients[i].reference < kNextToNothing * typical_gradient *
                                                       std::sqrt(static_cast<double>(gradients[i].count));
    if (is_noise ||
        step <= compare::kJump * compare::precision_of(at::kFloat).roundoff * (*wanted)[i].reference)
      continue;
    const auto squared = [](double x) { return x * x; };
    const double along =
        (squared((*made)[i].error) + squared(step) - squared((*apart)[i].error)) / 2;  // <made, wanted>
    worst = std::max(worst, 1 - (along / squared(step)));
  }
  return worst;
}

}  // namespace

Deviation deviation(const StepValues& actual, const StepValues& wide) {
  const intercept::Aside aside;
  Deviation result;
  result.outputs = worst_error(actual.outputs, wide.outputs, /*share_a_scale=*/false, result);
  result.gradients = worst_error(actual.gradients, wide.gradients, /*share_a_scale=*/true, result);
  result.updates = worst_shortfall(actual, wide, result);
  result.absorbs = !(result.updates <= compare::kAbsorbedShare);
  result.identical = result.identical && std::isfinite(result.outputs + result.gradients + result.updates);
  return result;
}

double ordinary_deviation(std::string_view dtype) {
  for (const at::ScalarType each : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    const compare::Precision& precision = compare::precision_of(each);
    if (precision.name == dtype) return 2 * compare::default_tolerance(precision);
  }
  throw std::invalid_argument("expected float16, bfloat16, float32 or float64, got '" + std::string(dtype) +
                              "'");
}

}  // namespace freebench
