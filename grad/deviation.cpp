#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <freebench/deviation.h>

#include <cmath>
#include <limits>
#include <stdexcept>

#include "compare/measures.h"
#include "intercept/internal_ops_guard.h"
#include "rules/step_error.h"

namespace freebench {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Nothing if the two lists differ in more than their values.
std::optional<std::vector<Distance>> distances(const Tensors& actual, const Tensors& wide,
                                               Deviation& deviation) {
  if (actual.size() != wide.size()) return std::nullopt;
  std::vector<Distance> all(actual.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (actual[i].defined() != wide[i].defined()) return std::nullopt;
    if (!actual[i].defined()) continue;
    if (actual[i].sizes() != wide[i].sizes()) return std::nullopt;
    all[i] = compare::distance(actual[i], wide[i]);
    if (mismatches(all[i].non_finite) > 0) return std::nullopt;
    deviation.identical = deviation.identical && all[i].error == 0;
  }
  return all;
}

std::optional<std::vector<Distance>> gradient_distances(const StepValues& actual, const StepValues& wide,
                                                        Deviation& deviation) {
  auto all = distances(actual.gradients, wide.gradients, deviation);
  for (std::size_t i = 0; all && i < std::min(all->size(), wide.gradient_sizes.size()); ++i)
    (*all)[i].count = wide.gradient_sizes[i];
  return all;
}

double worst_error(const std::optional<std::vector<Distance>>& all, bool share_a_scale) {
  if (!all) return kInfinity;
  const double size = share_a_scale ? rules::typical_size(*all) : 0;
  double worst = 0;
  for (const Distance& each : *all) {
    const double scale = size * std::sqrt(static_cast<double>(each.count));
    worst = std::max(worst, rules::is_next_to_nothing(each, size) ? each.error / scale : each.relative());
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
  const auto gradients = gradient_distances(wide, wide, unused).value_or(std::vector<Distance>());
  const double typical_gradient = rules::typical_size(gradients);
  double worst = 0;
  for (std::size_t i = 0; i < apart->size(); ++i) {
    const double step = (*wanted)[i].error;
    // An optimizer may scale a gradient of pure noise up to a full step; and float32 loses decays that nobody
    // misses.
    const bool is_noise = i < gradients.size() && rules::is_next_to_nothing(gradients[i], typical_gradient);
    if (is_noise || step <= rules::kToleratedRoundings * kFloat32.roundoff * (*wanted)[i].reference) continue;
    const auto squared = [](double x) { return x * x; };
    const double along =
        (squared((*made)[i].error) + squared(step) - squared((*apart)[i].error)) / 2;  // <made, wanted>
    worst = std::max(worst, 1 - (along / squared(step)));
  }
  return worst;
}

}  // namespace

at::Tensor condensed(const at::Tensor& tensor) {
  constexpr std::int64_t kSums = 4093;  // a prime, so that the rows of a matrix do not line up
  constexpr std::int64_t kRows = 16;
  const intercept::InternalOpsGuard internal;
  if (tensor.numel() <= kRows * kSums || tensor.is_complex())
    return tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  at::Generator dice = at::detail::createCPUGenerator(0);
  constexpr std::int64_t kBlock = kRows * kSums;
  const std::vector<at::Tensor> blocks = tensor.cpu().reshape(-1).split(kBlock);
  // Each block takes its signs from another place in one table.
  const at::Tensor signs = at::randint(2, {2 * kBlock}, dice, at::kDouble).mul_(2).sub_(1);
  const at::Tensor places = at::randint(kBlock, {std::ssize(blocks)}, dice, at::kLong);
  const at::Tensor sums = at::zeros({kBlock}, at::kDouble);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const std::int64_t size = blocks[i].numel();
    sums.narrow(0, 0, size)
        .addcmul_(blocks[i], signs.narrow(0, places.const_data_ptr<std::int64_t>()[i], size));
  }
  return sums.view({kRows, kSums}).sum(0);
}

Deviation deviation(const StepValues& actual, const StepValues& wide) {
  const intercept::InternalOpsGuard internal;
  Deviation result;
  const auto outputs = distances(actual.outputs, wide.outputs, result);
  result.all_outputs = outputs ? rules::step_error(*outputs).relative().value_or(0) : kInfinity;
  result.outputs = worst_error(outputs, /*share_a_scale=*/false);
  result.gradients = worst_error(gradient_distances(actual, wide, result), /*share_a_scale=*/true);
  result.updates = worst_shortfall(actual, wide, result);
  result.absorbs = !(result.updates <= rules::kAbsorbedShare);
  result.identical = result.identical && std::isfinite(result.outputs + result.gradients + result.updates);
  return result;
}

double ordinary_deviation(std::string_view dtype) {
  for (const Precision& precision : kPrecisions) {
    if (precision.name == dtype) return rules::step_tolerance(precision);
  }
  throw std::invalid_argument("expected float16, bfloat16, float32 or float64, got '" + std::string(dtype) +
                              "'");
}

}  // namespace freebench
