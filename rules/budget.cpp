#include "rules/budget.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace freebench {
namespace {

constexpr std::size_t kRecentSteps = 9;
constexpr double kShareForSuspects = 0.25;

}  // namespace

std::optional<double> Budget::plain_seconds() const {
  if (recent_.empty()) return std::nullopt;
  std::vector<double> sorted(recent_.begin(), recent_.end());
  std::ranges::sort(sorted);
  return sorted[(sorted.size() - 1) / 2];
}

void Budget::ended(Depth depth, double seconds, double own) {
  double cost = 0;
  if (depth == Depth::kNone) {
    recent_.push_back(seconds);
    if (recent_.size() > kRecentSteps) recent_.pop_front();
  } else {
    // A first step also holds the program's own start-up, which is neither cost nor income.
    const std::optional<double> plain = plain_seconds();
    cost = plain ? std::max(seconds - *plain, 0.0) : own;
    if (!plain) seconds = cost;
  }
  const double income = totals_.budget * (seconds - cost);
  balance_ += income - cost;
  suspects_balance_ = std::min(suspects_balance_, 0.0) + (kShareForSuspects * income);
  if (depth == Depth::kSuspects) {
    ++totals_.partial_steps;
    suspects_balance_ -= cost;
  } else if (depth == Depth::kFull) {
    // An irrational stride keeps the checked steps from falling in with any period of the program's.
    saved_first_ = 1 - (std::fmod(static_cast<double>(++totals_.full_steps) * std::numbers::phi, 1) / 2);
    full_cost_ = totals_.full_steps > 1 ? cost : 0;
  }
  plain_total_ += seconds - cost;
  spent_total_ += cost;
  totals_.spent = plain_total_ > 0 ? spent_total_ / plain_total_ : 0;
}

Depth Budget::next(bool is_urgent, bool has_suspects) {
  if (is_urgent || totals_.full_steps == 0) return Depth::kFull;
  if (recent_.empty()) return Depth::kNone;
  if (balance_ >= saved_first_ * full_cost_) return Depth::kFull;
  return has_suspects && suspects_balance_ > 0 ? Depth::kSuspects : Depth::kNone;
}

}  // namespace freebench
