#include <c10/util/StringUtil.h>
#include <freebench/comparison.h>

#include <cmath>
#include <limits>

#include "compare/chunks.h"
#include "compare/measures.h"
#include "compare/precision.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/tensors.h"
#include "rules/runs.h"

namespace freebench {
namespace {

/// Sums over the pairs in which both values are finite.
struct Sums {
  void add(const at::Tensor& all_a, const at::Tensor& all_b) {
    const Distance distance = compare::distance(all_a, all_b);
    mismatches += freebench::mismatches(distance.non_finite);
    error2 += distance.error * distance.error;
    b2 += distance.reference * distance.reference;
    along += distance.along;
    if (distance.error == 0) return;
    const at::Tensor gap = all_a.sub(all_b).abs_().nan_to_num_(0, 0, 0);
    // msprobe divides by the reference, and by float64's epsilon where that is zero.
    const at::Tensor relative =
        gap.div(all_b.abs().masked_fill_(all_b.eq(0), std::numeric_limits<double>::epsilon())).nan_to_num_(0);
    worst = std::max(worst, gap.max().item<double>());
    worst_relative = std::max(worst_relative, relative.max().item<double>());
    over_one += relative.ge(0.001).sum().item<std::int64_t>();
    over_five += relative.ge(0.005).sum().item<std::int64_t>();
  }

  double error2 = 0, b2 = 0, along = 0, worst = 0, worst_relative = 0;
  std::int64_t mismatches = 0, over_one = 0, over_five = 0;
};

bool are_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace

Difference difference(const at::Tensor& a, const at::Tensor& b) {
  const auto is_real = [](const at::Tensor& each) {
    return each.defined() && intercept::skip_reason(each).value_or(Skip::kFloat8) == Skip::kFloat8;
  };
  if (!is_real(a) || !is_real(b)) throw std::invalid_argument("expected two dense tensors of real numbers");
  if (a.sizes() != b.sizes())
    throw std::invalid_argument(
        c10::str("expected two tensors of one shape, got ", a.sizes(), " and ", b.sizes()));
  const intercept::InternalOpsGuard internal;
  Sums sums;
  compare::for_each_device_chunk(a, b, [&](const at::Tensor& x, const at::Tensor& y) { sums.add(x, y); });

  const double a2 = sums.b2 + (2 * sums.along) + sums.error2;
  const double norms = std::sqrt(std::max(a2, 0.0) * sums.b2);
  double cosine = sums.error2 == 0 ? 1 : 0;
  if (norms > 0) cosine = std::clamp((sums.b2 + sums.along) / norms, -1.0, 1.0);
  const auto share_within = [&](std::int64_t over) {
    return 1 - (static_cast<double>(over + sums.mismatches) /
                static_cast<double>(std::max<std::int64_t>(a.numel(), 1)));
  };
  const Distance distance = compare::distance(
      a, compare::find_precision(b.scalar_type()) != nullptr ? b : b.to(compare::widest_dtype(b.device())));
  const double error = distance.reference == 0 && distance.error > 0 ? 1 : distance.relative();
  const double worst = sums.mismatches > 0 ? HUGE_VAL : sums.worst;
  return {.error = sums.mismatches > 0 ? HUGE_VAL : error,
          .fails = rules::tensors_differ(cosine, worst),
          .measures = {{"Cosine", cosine},
                       {"EucDist", std::sqrt(sums.error2)},
                       {"MaxAbsErr", worst},
                       {"MaxRelativeErr", sums.mismatches > 0 ? HUGE_VAL : sums.worst_relative},
                       {"One Thousandth Err Ratio", share_within(sums.over_one)},
                       {"Five Thousandths Err Ratio", share_within(sums.over_five)}}};
}

Difference difference(const TensorStatistics& a, const TensorStatistics& b, std::int64_t count) {
  const auto finite_size = [](std::initializer_list<double> values) {
    double size = 0;
    for (const double value : values) size = std::isfinite(value) ? std::max(size, std::abs(value)) : size;
    return size;
  };
  Difference result;
  const auto include = [&](const char* name, double x, double y, double scale) {
    const double finite_gap = std::isfinite(x - y) ? std::abs(x - y) : HUGE_VAL;
    const double gap = are_same(x, y) ? 0 : finite_gap;
    result.measures[std::string(name) + " diff"] = gap == 0 ? 0 : x - y;
    const double error = gap > 0 ? gap / std::max(scale, finite_size({x, y})) : 0;
    result.error = std::max(result.error, error);
    // A mean that is zero but for rounding always differs by more than half of itself.
    const bool is_rounding = error <= rules::kToleratedRoundings * kFloat32.roundoff;
    result.fails = result.fails || (gap > rules::kMajority * finite_size({x, y}) && !is_rounding);
  };
  // A mean or an extreme may be near zero by chance, so each is judged on the scale of the values.
  const double largest =
      std::min(a.min, b.min) <= -rules::kMaskFrom ? 0 : finite_size({a.max, a.min, b.max, b.min});
  include("Max", a.max, b.max, largest);
  include("Min", a.min, b.min, largest);
  include("Mean", a.mean, b.mean,
          finite_size({a.norm, b.norm}) / std::sqrt(static_cast<double>(std::max<std::int64_t>(count, 1))));
  include("L2norm", std::abs(a.norm), std::abs(b.norm), 0);  // msprobe gives one number's norm its sign
  return result;
}

Divergence::Event Divergence::judge(double inputs, double outputs, const std::vector<std::string>& dtypes) {
  const Precision* precision = &kFloat32;
  for (const Precision& each : kPrecisions) {
    if (std::ranges::count(dtypes, each.name) > 0) precision = coarser(precision, &each);
  }
  const double before = std::exchange(largest_, std::max({largest_, inputs, outputs}));
  if (rules::is_new_divergence(inputs, before, *precision)) return Event::kEnters;
  const double tolerance = rules::default_tolerance(*precision);
  const bool is_jump = inputs <= tolerance && outputs > rules::kJump * inputs;
  return rules::is_new_divergence(outputs, before, *precision) || (is_jump && outputs > tolerance)
             ? Event::kArises
             : Event::kNone;
}

}  // namespace freebench
