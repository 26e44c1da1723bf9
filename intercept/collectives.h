// Note [Collectives are only looked at]
// A collective never runs twice, nothing waits for one, and freebench starts none: so ranks may check
// different calls. What one has received is read when the program first uses it, by when the program itself
// has waited; or when the step ends, if it has finished by then. Only a trace does more; see trace_host.h.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "common/attempt.h"
#include "intercept/transfer.h"

namespace freebench::intercept {

/// Safe to use from several threads. Its callbacks run within an InternalOpsGuard, and what they throw is a
/// counted failure.
class Collectives final : private Listener {
 public:
  /// Called once, with whether the results are there.
  using OnArrival = std::function<void(const Transfer&, bool has_arrived)>;
  /// Called before a transfer starts. It may return null.
  using OnDeparture = std::function<OnArrival(const Transfer&)>;

  Collectives(SkipCounter& counter, OnDeparture on_departure)
      : counter_(counter), on_departure_(std::move(on_departure)) {}

  /// Runs the real call of an operator that is skipped as a collective.
  void proceed(Call& call);

  /// Whether before_use() must precede calls of this operator.
  [[nodiscard]] bool need(const Operator& op) const { return are_awaited_ && op.skip != Skip::kView; }
  void before_use(const Call& call);

  /// The same for a use that is no call.
  void before_use(std::span<const at::Tensor> used);

  /// Reads what has arrived by now.
  void poll();
  /// The same, and gives the rest up.
  void end_step();

 private:
  struct PendingTransfer {
    Transfer transfer;
    std::function<bool()> has_finished;
    OnArrival on_arrival;
    bool is_in_place = false;
  };

  Interest interest_in(const Operator& op) override;
  void on_call(Call& call) override { proceed(call); }
  /// Takes out the transfers that `is_due` chooses.
  void complete(const std::function<bool(const PendingTransfer&)>& is_due, bool is_used);

  SkipCounter& counter_;
  OnDeparture on_departure_;
  std::mutex mutex_;
  std::vector<PendingTransfer> pending_;
  std::atomic<bool> are_awaited_ = false;
};

}  // namespace freebench::intercept
