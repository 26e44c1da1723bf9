// Early warning: a site whose largest value is heading for its dtype's limit.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "common/label.h"
#include "common/measures.h"
#include "common/precision.h"
#include "rules/verdict.h"

namespace freebench::rules {

/// The largest magnitude, but for a mask's. 0 unless all is finite.
double largest_of(const Extremes& values, const Precision& precision);

/// Whether a site with such a value is followed: its square would overflow.
inline bool is_large(double largest, const Precision& precision) {
  return largest * largest >= precision.largest;
}

class Growth {
 public:
  struct Forecast {
    Label label;
    std::int64_t arrival;  ///< the step
    Verdict verdict;
  };

  /// For a result that is_large().
  void add(const Label& label, const Precision& precision, double largest);
  /// Each site is announced once. The soonest comes first.
  std::vector<Forecast> end_step(std::int64_t step);

 private:
  struct Point {
    double step;
    double log;
  };
  struct Site {
    Label label;
    std::deque<Point> recent;
    bool is_announced = false;
  };

  std::map<std::tuple<const std::string*, Stage, const Place*, const Precision*>, Site> sites_;
};

}  // namespace freebench::rules
