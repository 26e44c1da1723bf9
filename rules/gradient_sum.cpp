#include "rules/gradient_sum.h"

#include <cmath>

namespace freebench::rules {
namespace {

double squared_distance(const Sample& a, const Sample& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return sum;
}

}  // namespace

void GradientSum::add(const Distance& distance, const Sample& real_values, const Sample& wide_values) {
  squares_ = {.count = distance.count,
              .error = std::hypot(squares_.error, distance.error),
              .reference = std::hypot(squares_.reference, distance.reference)};
  real.resize(real_values.size());
  wide.resize(wide_values.size());
  for (std::size_t i = 0; i < real.size(); ++i) {
    real[i] += real_values[i];
    wide[i] += wide_values[i];
  }
  sampled_error2_ += squared_distance(real_values, wide_values);
  sampled_wide2_ += dot(wide_values, wide_values);
}

Distance GradientSum::distance() const {
  const auto gain = [](double of_sum, double of_terms) {
    return of_terms > 0 && std::isfinite(of_terms) ? std::sqrt(of_sum / of_terms) : 1;
  };
  return {.count = squares_.count,
          .error = squares_.error * gain(squared_distance(real, wide), sampled_error2_),
          .reference = squares_.reference * gain(dot(wide, wide), sampled_wide2_)};
}

}  // namespace freebench::rules
