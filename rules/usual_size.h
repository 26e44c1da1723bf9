#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace freebench::rules {

/// As a model converges, its residuals and gradients shrink while their errors stay as they were. Such a
/// result is judged on the second largest size that it has had, so that one large step cannot hide a later
/// fault.
class UsualSize {
 public:
  /// Before a result of `step` is judged.
  void begin(std::int64_t step) {
    if (std::exchange(step_, step) == step) return;

    second_ = std::max(second_, std::min(now_, largest_));
    largest_ = std::max(largest_, now_);
    now_ = 0;
  }

  void add(double norm) { now_ = std::max(now_, norm); }

  /// 0 if there were not yet two steps.
  [[nodiscard]] double norm() const { return second_; }
  [[nodiscard]] std::int64_t step() const { return step_; }

 private:
  double largest_ = 0;
  double second_ = 0;
  double now_ = 0;

  std::int64_t step_ = -1;
};

}  // namespace freebench::rules
