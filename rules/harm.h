// Note [Harm]
// An error that differs from step to step acts like a smaller batch. One that repeats moves the point at
// which the training ends. With e a step's gradient error, less its part along each parameter's gradient (a
// plain scale, which Adam ignores), the squared bias is the mean of <e_i, e_j> over different steps, and the
// rest of |e|^2 is noise. Both are shares of the gradient. A fixed sample of each parameter gives the angles;
// the sizes are measured whole.
#pragma once

#include <freebench/report.h>

#include <deque>
#include <map>

#include "rules/absorption.h"

namespace freebench::rules {

struct SampledGradient {
  std::string name;  ///< the same in every step
  Distance distance;
  Sample real;
  Sample wide;
};

class HarmForecast {
 public:
  struct Step {
    std::vector<SampledGradient> gradients;
    /// The error that the inputs' own rounding gives. A gradient that is so far off is the exact one of
    /// weights that are one rounding away, and so does no harm.
    double floor = 0;
    std::optional<double> lost_update;
    bool is_lower_bound = false;
  };

  /// A step whose gradient is zero or not finite is left out.
  void add(const Step& step);
  /// A NaN or an infinity has reached the training.
  void add_non_finite() { has_non_finite_ = true; }
  /// Of the recent steps, or of an earlier stretch that was worse.
  [[nodiscard]] Harm harm() const;
  /// Of the recent steps, once there are two.
  [[nodiscard]] std::optional<double> recent_bias() const;

  /// Whether it is harmful mostly for its bias, whose line is not known yet.
  [[nodiscard]] bool lacks_blame() const;
  /// Dotted with a sample of a parameter's error, this gives the part that repeats. Null for an unknown name.
  [[nodiscard]] const Sample* direction_of(const std::string& name) const;
  void blame(std::vector<ErrorShare> shares) { shares_ = std::move(shares); }

 private:
  /// Of one parameter: the earlier steps' samples, each with less weight than the next.
  struct Sums {
    Sample error;
    Sample gradient;
  };
  struct Figures {
    double error2 = 0;
    std::optional<double> repeated;  // its part along the earlier steps' mean error, times the size of that
    double alike = 0;                // the cosine of its gradient with theirs
    double floor = 0;
    std::optional<double> lost_update;
    bool is_lower_bound = false;
  };

  [[nodiscard]] Harm of_recent_steps() const;

  std::map<std::string, Sums> sums_;
  double weight_ = 0;  // of the steps in them
  std::deque<Figures> recent_;
  Harm worst_;
  std::optional<std::vector<ErrorShare>> shares_;
  bool has_non_finite_ = false;
};

}  // namespace freebench::rules
