// Decides which steps are checked, so that checking adds no more than a share of the time.
#pragma once

#include <freebench/report.h>

#include <deque>
#include <optional>

namespace freebench {

enum class Depth : std::uint8_t { kNone, kSuspects, kFull };

/// Each step earns `share` of a plain step's time, and a checked one pays for what it took beyond that.
class Budget {
 public:
  explicit Budget(double share) { totals_.budget = share; }

  /// `own` is the time of freebench's own work in the step. It stands in until a plain step has been timed.
  void ended(Depth depth, double seconds, double own);

  /// An urgent step is checked in full on credit.
  Depth next(bool is_urgent, bool has_suspects);

  [[nodiscard]] const Sampling& totals() const { return totals_; }

 private:
  [[nodiscard]] std::optional<double> plain_seconds() const;

  Sampling totals_;
  std::deque<double> recent_;  // times of unchecked steps
  double plain_total_ = 0;
  double spent_total_ = 0;
  double balance_ = 0;
  double suspects_balance_ = 0;  // the part of it that partial steps may use
  double full_cost_ = 0;
  double saved_first_ = 0;  // the share of a full step's cost that is earned before it, and not after
};

}  // namespace freebench
