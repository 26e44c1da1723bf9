// How deeply each step is checked.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>

#include "compare/device/late_value.h"
#include "handlers/context.h"
#include "intercept/internal_ops_guard.h"
#include "rules/budget.h"

namespace freebench {

/// Without a budget every selected step is checked in full. It also says which steps defer. Safe to use from
/// several threads.
class StepScheduler {
 public:
  explicit StepScheduler(handlers::Context& context);

  /// By the options `steps` and `ranks`. May be called again for the same step.
  void begin_step(bool is_selected, bool is_on_rank);
  /// After the step has been judged.
  void end_step();

  /// The time between the two belongs to no step.
  void pause();
  void resume();

  /// The rest of this step is checked after all if the loss before this one turned non-finite, and a loss
  /// scaler has kept the optimizer from ending the step. `callback` is then run, on any thread.
  void backward_begins(const at::Tensor& loss);
  void on_late_check(std::function<void()> callback);

  [[nodiscard]] Depth depth() const { return depth_; }
  /// Whether this step is scanned for NaNs; and whether that is all that the options ask for.
  [[nodiscard]] bool scans() const { return scans_; }
  [[nodiscard]] bool only_scans() const { return only_scans_ && scans_; }
  /// Why the calls of a step that is not checked are left out.
  [[nodiscard]] Skip skip() const { return is_selected_ ? Skip::kBudget : Skip::kFiltered; }
  [[nodiscard]] Sampling totals() const;

 private:
  void set_depth(Depth depth);
  /// Whether one of the losses that have reached the host since it was last asked has turned non-finite.
  bool loss_has_turned();

  handlers::Context& context_;
  std::atomic<Depth> depth_ = Depth::kNone;
  std::atomic<bool> is_selected_ = false;
  std::atomic<bool> scans_ = false;
  bool always_scans_;
  bool only_scans_;
  mutable std::mutex mutex_;  // for all below
  std::optional<Budget> budget_;
  std::optional<intercept::InternalOpsGuard::Stopwatch> stopwatch_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<std::chrono::steady_clock::time_point> paused_at_;

  bool is_urgent_ = false;
  bool has_checked_ = false;
  bool must_explain_ = false;
  std::int64_t site_changes_ = 0;
  std::int64_t finding_changes_ = 0;
  bool has_suspects_ = false;

  std::deque<compare::LateValue> losses_;
  bool was_finite_ = true;
  std::mutex late_mutex_;  // for the next
  std::function<void()> on_late_check_;
};

}  // namespace freebench
