// How deeply each step is checked.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <mutex>
#include <optional>

#include "intercept/aside.h"
#include "report/agenda.h"
#include "session/budget.h"

namespace freebench {

/// Without a budget every selected step is checked in full. It also says which steps defer.
class Pace {
 public:
  Pace(double budget, Ledger& ledger, Agenda& agenda);

  /// May be called again for the same step.
  Depth begin_step(bool is_selected);
  /// After the step has been judged.
  void end_step();

  /// The time between the two belongs to no step.
  void pause();
  void resume();

  /// Returns true if the rest of this step is to be checked after all: the loss before this one turned
  /// non-finite, and a loss scaler has kept the optimizer from ending the step. Safe to use from any thread.
  bool backward_begins(const at::Tensor& loss);

  [[nodiscard]] Sampling totals() const { return budget_ ? budget_->totals() : Sampling(); }

 private:
  /// Looks at the last loss, and lets go of it.
  bool loss_has_turned();

  Ledger& ledger_;
  Agenda& agenda_;
  std::optional<Budget> budget_;
  std::optional<intercept::Aside::Stopwatch> stopwatch_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<std::chrono::steady_clock::time_point> paused_at_;
  Depth depth_ = Depth::kNone;
  bool is_selected_ = false;
  bool is_urgent_ = false;
  bool has_checked_ = false;
  bool must_explain_ = false;
  std::int64_t site_changes_ = 0;
  std::int64_t finding_changes_ = 0;
  bool has_suspects_ = false;
  std::mutex mutex_;  // for the two below
  at::Tensor loss_;
  bool was_finite_ = true;
};

}  // namespace freebench
