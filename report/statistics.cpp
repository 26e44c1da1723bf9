#include "report/statistics.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

namespace freebench {
namespace {

constexpr std::size_t kMostPeriods = 64;

}  // namespace

void ErrorHistogram::add(double error) {
  const auto last = static_cast<double>(counts_.size() - 1);
  double bin = 0;
  if (error > 0)
    bin = std::isinf(error)
              ? last
              : std::clamp(1 + ((std::log2(error) - kLeastExponent) * kPerOctave), 1.0, last - 1);
  ++counts_.at(static_cast<std::size_t>(bin));
}

void ErrorHistogram::add(const ErrorHistogram& other) {
  std::ranges::transform(counts_, other.counts_, counts_.begin(), std::plus{});
}

double ErrorHistogram::quantile(double share) const {
  double left = share * std::accumulate(counts_.begin(), counts_.end(), 0.0);
  std::size_t bin = 0;
  for (; bin + 1 < counts_.size(); ++bin) {
    left -= static_cast<double>(counts_.at(bin));
    if (left <= 0) break;
  }
  if (bin == 0) return 0;
  return bin + 1 == counts_.size()
             ? HUGE_VAL
             : std::exp2(kLeastExponent + ((static_cast<double>(bin) - 0.5) / kPerOctave));
}

void Statistics::Group::add(double error) {
  ++checked;
  worst = std::max(worst, error);
  errors.add(error);
}

Statistics::Row& Statistics::row(const Label& label, std::string_view dtype) {
  const auto [entry, is_new] = rows_.try_emplace({label.op, label.stage, dtype, label.layer});
  if (is_new) {
    entry->second.totals = {.api = *label.op,
                            .stage = name_of(label.stage),
                            .dtype = std::string(dtype),
                            .layer = std::string(label.layer)};
  }
  return entry->second;
}

Statistics::Group& Statistics::period_of(std::int64_t step) {
  while (periods_.size() > kMostPeriods) {
    period_ *= 2;
    for (const auto& [first, group] : std::exchange(periods_, {})) {
      Group& merged = periods_[first - (first % period_)];
      merged.checked += group.checked;
      merged.worst = std::max(merged.worst, group.worst);
      merged.errors.add(group.errors);
    }
  }
  return periods_[step - (step % period_)];
}

void Statistics::checked(const Label& label, const Measurement& measured) {
  Row& each = row(label, measured.dtype);
  ApiTotals& totals = each.totals;
  ++totals.checked;
  totals.worst_error = std::max(totals.worst_error, measured.own_error.value_or(0));
  totals.amplification = std::max(totals.amplification, measured.amplification);
  totals.bias += (measured.bias - totals.bias) / static_cast<double>(totals.checked);
  totals.overflow = std::max(totals.overflow, measured.overflow);
  totals.underflow = std::max(totals.underflow, measured.underflow);
  if (measured.is_substituted) {
    ++totals.fixed;
    totals.moved = std::max(totals.moved, measured.moved);
  }
  if (measured.own_error) each.errors.add(*measured.own_error);
  if (std::ranges::count(kPrecisions, measured.dtype, &Precision::name) > 0)
    coarsest_ = std::max(coarsest_, {measured.roundoff, measured.dtype});
  period_of(label.step).add(measured.error);

  Group*& module = by_place_[{label.place, label.stage}];
  if (module == nullptr)
    module = &modules_.try_emplace({label.place->module, label.stage}, modules_.size(), Group())
                  .first->second.second;
  module->add(measured.error);
}

void Statistics::write(Report& report) const {
  report.dtype = coarsest_.second;
  for (const auto& [key, each] : rows_) {
    ApiTotals& totals = report.apis.emplace_back(each.totals);
    const auto calls = calls_.find({std::get<0>(key), std::get<1>(key)});
    totals.rank = report.rank;
    totals.calls = std::max(totals.checked, calls == calls_.end() ? 0 : calls->second);
    totals.median_error = std::min(each.errors.quantile(0.5), totals.worst_error);
    totals.p99_error = std::min(each.errors.quantile(0.99), totals.worst_error);
  }
  std::ranges::sort(report.apis, {}, [](const ApiTotals& each) {
    return std::tie(each.api, each.stage, each.dtype, each.layer);
  });

  const auto median = [](const Group& group) { return std::min(group.errors.quantile(0.5), group.worst); };
  report.modules.resize(modules_.size());
  for (const auto& [key, entry] : modules_) {
    const auto& [order, group] = entry;
    report.modules[order] = {.module = key.first,
                             .stage = name_of(key.second),
                             .rank = report.rank,
                             .checked = group.checked,
                             .median_error = median(group),
                             .worst_error = group.worst};
  }
  for (const auto& [first, group] : periods_) {
    report.timeline.push_back({.first_step = first,
                               .last_step = first + period_ - 1,
                               .rank = report.rank,
                               .checked = group.checked,
                               .median_error = median(group),
                               .worst_error = group.worst});
  }
}

}  // namespace freebench
