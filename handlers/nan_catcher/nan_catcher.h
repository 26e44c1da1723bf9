// The option catch_nan: one pass over each new result, and no second run. See Note [Where a NaN began].
//
// On the host a result is scanned at once, and only a bad one makes the catcher look at the call's inputs and
// line. A device's numbers come later, when the tensors have gone: there each call is located, and each input
// that no scanned call has written is scanned too.
#pragma once

#include <c10/util/SmallVector.h>

#include <mutex>

#include "handlers/nan_catcher/batch.h"
#include "handlers/nan_catcher/scan_log.h"
#include "handlers/nan_catcher/storages.h"
#include "intercept/hook.h"
#include "report/outcome.h"

namespace freebench::handlers {

/// Safe to use from several threads. It calls the host only without its lock.
class NanCatcher {
 public:
  explicit NanCatcher(Context& context) : context_(context), log_(context) {}

  [[nodiscard]] static intercept::Interest interest_in(const Operator& op);
  /// Runs `proceed`, the real call, once. Says what became of the call in `outcome`, unless it was scanned.
  /// Only `proceed` and Host::stop throw.
  void scan(intercept::Call& call, c10::function_ref<void()> proceed, Outcome& outcome);

  void backward_begins(const at::Tensor& loss);
  /// These storages are about to get values that have nothing to do with their last ones.
  void forget(std::span<const at::Tensor> tensors);
  /// Calls have run, or will, that are not scanned.
  void lose_track();

  /// `is_checked` as in ScanLog. With `waits`, all is in the report when it returns.
  void end_step(bool is_checked, bool waits);
  /// Calls Host::stop, if the options ask for it and there is a reason.
  void stop_if_caught();

 private:
  friend class CallScan;

  /// Adds the tensor to the event, with its values now or later. The lock is held.
  void measure(ScanLog::Event& event, const at::Tensor& tensor, rules::ScannedTensor scanned);
  /// What backward has made, and is still there, is a gradient. The lock is held.
  void backward_ended();
  void add_reach(const std::vector<std::shared_ptr<rules::StorageState>>& storages, rules::Reach what);
  /// A call that is only said to happen here, for tensors that may never have been scanned.
  void scan_as_inputs(std::span<const at::Tensor> tensors, const Operator& op, rules::Reach what);
  enum class Update : std::uint8_t { kOfState, kOfWeights };
  void before_update(bool is_of_weights);

  /// See NanOrigins::were_discarded. The lock is not held.
  void look_for_discards();

  /// Whether a forward pass has begun a batch, and no backward has followed.
  bool has_open_batch();
  /// A batch begins with a pass's first call within a module, and again whenever that line comes back.
  void add_to_batch(intercept::Call& call, const Place& place, at::Device device);

  Context& context_;
  std::mutex mutex_;  // for all below
  ScanLog log_;
  compare::DeviceExtremes device_;
  ScannedStorages storages_;
  std::vector<std::array<std::int64_t, 2>> counts_;  // of this step's calls, by operator and stage
  std::vector<const c10::StorageImpl*> made_in_backward_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> received_;
  std::shared_ptr<Batch> batch_;
  const Place* batch_place_ = nullptr;  // of its first call; null if the next call begins another
  bool has_backward_ = false;           // in this step
  bool awaits_update_ = false;
  bool awaits_weights_ = false;
};

/// FSDP's operators are never run again, but they do write values.
inline bool only_keeps_books(const Operator& op) {
  return op.skip == Skip::kBookkeeping && !(op.custom && op.writes);
}

/// The tensor that holds its floating values, or an undefined one. `why_not` is set if it has some that
/// cannot be read.
at::Tensor scannable(const at::Tensor& tensor, std::optional<Skip>& why_not);

}  // namespace freebench::handlers
