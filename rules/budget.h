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
  /// `is_scanned` is for a step that wants_scan() chose.
  void ended(Depth depth, double seconds, double own, bool is_scanned = false);

  /// Whether the next step, if it is not checked, is to be scanned for NaNs. Such steps take turns with plain
  /// ones until their cost is known. Then all are scanned, if the budget can pay for that; if not, a few, to
  /// ask again.
  [[nodiscard]] bool wants_scan() const;

  /// An urgent step is checked in full on credit.
  Depth next(bool is_urgent, bool has_suspects);

  [[nodiscard]] const Sampling& totals() const { return totals_; }

 private:
  [[nodiscard]] std::optional<double> plain_seconds() const;

  Sampling totals_;
  std::deque<double> recent_;        // times of unchecked steps
  std::deque<double> scanned_;       // likewise, of scanned ones
  std::optional<double> scan_cost_;  // as a share of a plain step, once it is paid for
  std::int64_t unchecked_steps_ = 0;
  double plain_total_ = 0;
  double spent_total_ = 0;
  double balance_ = 0;
  double suspects_balance_ = 0;  // the part of it that partial steps may use
  double full_cost_ = 0;
  double saved_first_ = 0;  // the share of a full step's cost that is earned before it, and not after
};

}  // namespace freebench
