#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace freebench::rules {

/// As a model converges, its residuals and gradients shrink while their errors stay as they were. Such a
/// result is judged on the size that it had while it was accurate. That takes two steps, so that one large
/// step cannot hide a later fault.
class UsualSize {
 public:
  /// Before a result of `step` is judged.
  void begin(std::int64_t step) {
    if (std::exchange(step_, step) == step) return;
    if (was_accurate_ && now_ <= second_) largest_ = second_ = now_;
    second_ = std::max(second_, std::min(now_, largest_));
    largest_ = std::max(largest_, now_);
    now_ = 0;
    was_accurate_ = true;
  }

  /// `is_accurate` is on the scale of `norm` itself.
  void add(double norm, bool is_accurate) {
    now_ = std::max(now_, norm);
    was_accurate_ = was_accurate_ && is_accurate;
  }

  /// 0 if there were not yet two steps.
  [[nodiscard]] double norm() const { return second_; }
  [[nodiscard]] std::int64_t step() const { return step_; }

 private:
  double largest_ = 0;
  double second_ = 0;
  double now_ = 0;
  bool was_accurate_ = true;
  std::int64_t step_ = -1;
};

}  // namespace freebench::rules
