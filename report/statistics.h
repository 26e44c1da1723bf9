// Statistics of the checked calls, in memory that does not grow with the steps.
#pragma once

#include <freebench/report.h>

#include <array>
#include <map>
#include <tuple>

#include "common/label.h"
#include "rules/measurement.h"

namespace freebench {

/// Quantiles of relative errors, to within 9%.
class ErrorHistogram {
 public:
  void add(double error);
  void add(const ErrorHistogram& other);
  [[nodiscard]] double quantile(double share) const;

 private:
  static constexpr int kPerOctave = 4;
  static constexpr int kLeastExponent = -60;
  std::array<std::int64_t, (80 * kPerOctave) + 2> counts_{};  // zero first, infinity last
};

/// Not safe to use from several threads at once.
class Statistics {
 public:
  void called(const Label& label) { ++calls_[{label.op, label.stage}]; }
  void checked(const Label& label, const Measurement& measured);
  void flagged(const Label& label, std::string_view dtype) { ++row(label, dtype).totals.flagged; }

  /// Fills in `dtype`, `apis`, `modules` and `timeline`.
  void write(Report& report) const;

 private:
  struct Row {
    ApiTotals totals;
    ErrorHistogram errors;
  };
  struct Group {
    void add(double error);
    std::int64_t checked = 0;
    double worst = 0;
    ErrorHistogram errors;
  };

  Row& row(const Label& label, std::string_view dtype);
  Group& period_of(std::int64_t step);

  std::map<std::pair<const std::string*, Stage>, std::int64_t> calls_;
  std::map<std::tuple<const std::string*, Stage, std::string_view, std::string_view>, Row> rows_;
  std::map<std::pair<std::string, Stage>, std::pair<std::size_t, Group>>
      modules_;  // with the order of first use
  std::map<std::pair<const Place*, Stage>, Group*> by_place_;
  std::map<std::int64_t, Group> periods_;  // by first step
  std::int64_t period_ = 1;                // steps in each; it doubles as the run goes on
  std::pair<double, std::string_view> coarsest_;
};

}  // namespace freebench
