#include "rules/budget.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "rules/thresholds.h"

namespace freebench {
namespace {

constexpr std::size_t kRecentSteps = 9;
constexpr std::size_t kTrialSteps = 4;
constexpr std::int64_t kStepsBetweenTrials = 25;
constexpr double kShareForSuspects = 0.25;

}  // namespace

std::optional<double> Budget::plain_seconds() const {
  if (recent_.empty()) return std::nullopt;
  std::vector<double> sorted(recent_.begin(), recent_.end());
  std::ranges::sort(sorted);
  return sorted[(sorted.size() - 1) / 2];
}

bool Budget::wants_scan() const {
  if (rules::kScanShare * totals_.budget < rules::kLeastScanCost) return false;
  return scan_cost_ || unchecked_steps_ % (scanned_.size() < kTrialSteps ? 2 : kStepsBetweenTrials) == 1;
}

void Budget::ended(Depth depth, double seconds, double own, bool is_scanned) {
  double cost = 0;
  if (depth == Depth::kNone) {
    ++unchecked_steps_;
    std::deque<double>& times = is_scanned && !scan_cost_ ? scanned_ : recent_;
    if (is_scanned && scan_cost_) cost = seconds * *scan_cost_ / (1 + *scan_cost_);
    times.push_back(seconds - cost);
    if (times.size() > kRecentSteps) times.pop_front();
    if (&times == &scanned_ && !recent_.empty()) {
      // Whatever else the machine does only adds time, so the quickest steps are compared.
      const double share =
          std::max((std::ranges::min(scanned_) / std::ranges::min(recent_)) - 1, rules::kLeastScanCost);
      cost = seconds * share / (1 + share);
      if (scanned_.size() >= kTrialSteps && share <= rules::kScanShare * totals_.budget) scan_cost_ = share;
    }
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
