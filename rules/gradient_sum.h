// The error of a sum of gradients that were only ever seen one at a time.
#pragma once

#include "common/measures.h"
#include "rules/absorption.h"
#include "rules/runs.h"

namespace freebench::rules {

/// The terms' norms are known. A sample of their values shows how far the terms point the same way.
class GradientSum {
 public:
  void add(const Distance& distance, const Sample& real_values, const Sample& wide_values);

  [[nodiscard]] Distance distance() const;

  Sample real;  ///< of the sum, like the next
  Sample wide;

 private:
  Distance squares_;  // with the roots of the sums of the terms' squares
  double sampled_error2_ = 0;
  double sampled_wide2_ = 0;
};

}  // namespace freebench::rules
