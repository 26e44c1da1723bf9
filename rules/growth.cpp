#include "rules/growth.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/text.h"
#include "rules/excuses.h"
#include "rules/thresholds.h"

namespace freebench::rules {
namespace {

constexpr std::size_t kGrowthWindow = 128;

struct Trend {
  double slope;
  double doubt;  // its standard error
  double last;   // the line's value at the last point
};

/// The least-squares line through at least three points.
Trend trend_of(const auto& points) {
  const auto count = static_cast<double>(points.size());
  double step = 0;
  double log = 0;
  for (const auto& each : points) {
    step += each.step / count;
    log += each.log / count;
  }
  double xx = 0;
  double xy = 0;
  double yy = 0;
  for (const auto& each : points) {
    xx += (each.step - step) * (each.step - step);
    xy += (each.step - step) * (each.log - log);
    yy += (each.log - log) * (each.log - log);
  }
  const double slope = xy / xx;
  return {slope, std::sqrt(std::max(yy - (slope * xy), 0.0) / (count - 2) / xx),
          log + (slope * (points.back().step - step))};
}

}  // namespace

double largest_of(const Extremes& values, const Precision& precision) {
  if (values.has_nan || std::isinf(values.above)) return 0;
  return std::max(values.above, values.below >= kMaskShare * precision.largest ? 0 : values.below);
}

void Growth::add(const Label& label, const Precision& precision, double largest) {
  Site& site = sites_[{label.op, label.stage, label.place, &precision}];
  const Point point{static_cast<double>(label.step), std::log(largest)};
  if (!site.recent.empty() && site.recent.back().step == point.step) {
    if (site.recent.back().log >= point.log) return;
    site.recent.pop_back();
  }
  site.label = label;
  site.recent.push_back(point);
  if (site.recent.size() > kGrowthWindow) site.recent.pop_front();
}

std::vector<Growth::Forecast> Growth::end_step(std::int64_t step) {
  std::vector<Forecast> found;
  for (auto& [key, site] : sites_) {
    const Precision& precision = *std::get<const Precision*>(key);
    const auto& points = site.recent;
    if (site.is_announced || site.label.step != step ||
        static_cast<double>(points.size()) < kLeastGrowthSteps)
      continue;
    const std::size_t half = points.size() / 2;
    const Trend early = trend_of(points | std::views::take(half));
    const Trend late = trend_of(points | std::views::drop(half));
    const auto is_steady = [](const Trend& each) { return each.slope > kUnlikelyDraw * each.doubt; };
    // Growth that has only begun shows in the later half alone. Any that is slower than exponential falls off
    // there.
    const Trend trend = is_steady(late) ? late : trend_of(points);
    const double limit = std::log(precision.largest);
    const double left = (limit - trend.last) / trend.slope;
    if (!is_steady(trend) || late.slope < kMajority * early.slope || trend.last < kWarningRange * limit ||
        left > kWarningSteps)
      continue;
    const std::int64_t arrival = step + std::llround(std::max(left, 1.0));
    const double largest = std::exp(points.back().log);
    found.push_back(
        {site.label,
         arrival,
         {.kind = Kind::kOverflow,
          .error = largest / precision.largest,
          .limit = 1,
          .dtype = precision.name,
          .evidence = "Its largest value is " + brief(largest) + " and grows by " +
                      brief(100 * std::expm1(trend.slope)) + "% a step. At that rate it overflows " +
                      std::string(precision.name) + " at step " + std::to_string(arrival) + '.',
          .excuse = kNotYet}});
    site.is_announced = true;
  }
  std::ranges::sort(found, {}, [](const Forecast& each) {
    return std::tuple(each.arrival, each.label.place->line, each.label.ordinal);
  });
  return found;
}

}  // namespace freebench::rules
