// The layer "shadow": each kernel runs a second time on the wider twins of its tensors.
//
// Note [The shadow works on kernels]
// The hook sees calls as users know them, and findings are named after those. But the twins follow the
// kernels within each call: autocast's casts and a composite's parts. So whatever autograd saves has a twin,
// and backward is as wide as forward.
#pragma once

#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "perturb/runner.h"
#include "perturb/shadow/empty_tensors.h"
#include "perturb/shadow/packed_values.h"
#include "perturb/shadow/twins.h"

namespace freebench::perturb {

/// Hears, within Shadow::exclusively, what becomes of the twins outside their second runs.
class TwinObserver {
 public:
  virtual ~TwinObserver() = default;

  /// Whether gradients keep their twins when their backward pass has ended.
  [[nodiscard]] virtual bool keeps_gradients() const { return false; }
  /// Whether twins are quantised as their tensors are; see Note [Twins pass through quantisation].
  [[nodiscard]] virtual bool quantizes_twins() const { return false; }
  /// The program has copied the bytes of a whole storage.
  virtual void copied(Twin& /*source*/, Twin& /*target*/) {}
  /// The program reads the tensor's values.
  virtual void is_read(const at::Tensor& /*tensor*/, Twin* /*twin*/) {}
  /// The program takes its size, or asks whether it is close to another.
  virtual void is_measured(Twin& /*twin*/) {}
  /// The tensor goes into a call that runs only once, so nothing more can be known of its error.
  virtual void escapes(Twin& /*twin*/) {}
  /// The program's own choices have decided a shape or an order, and the twin's were set aside.
  virtual void not_followed(Twin& /*choices*/) {}
  /// Quantised values go where their twins cannot follow, such as into bit operations.
  virtual void loses_levels() {}
  /// They have come back, in the tensor whose twin this now is.
  virtual void unpacked(Twin& /*twin*/, const PackedValues::Match& /*match*/) {}
  /// See Note [Hidden writes on a device].
  virtual void may_be_stale(Twin& /*twin*/, const compare::Lazy<bool>& /*is_stale*/) {}
  /// A kernel that computes has run only once.
  virtual void unchecked() {}
  /// A kernel is about to read what was written behind the dispatcher's back.
  virtual void was_written_unseen() {}
  /// The program has made the tensor from an array or a list.
  virtual void is_given(const at::Tensor& /*tensor*/) {}
  /// A kernel reads floating values as another dtype.
  virtual void is_reinterpreted() {}
  /// A backward pass begins at this number.
  virtual void is_root(Twin& /*loss*/) {}
  /// Values that are no gradient go to other ranks, and their twin does not.
  virtual void is_sent() {}
  /// A backward pass has given these. They start afresh, so the optimizer answers for its own arithmetic
  /// alone.
  virtual void gradients_done(std::span<const TwinRef> /*gradients*/) {}
  virtual void gradients_summed_over_ranks() {}
  /// `skips` is true if the loss scaler has found an overflow while it scales up.
  virtual void scaler_checked(const at::Tensor& /*skips*/) {}
  virtual void scaler_updated() {}
  virtual void dropped(std::int64_t /*twins*/) {}
};

class Shadow final : public Runner {
 public:
  explicit Shadow(const RunnerContext& given);

  void exclusively(c10::function_ref<void()> work) override;
  std::optional<Skip> prepare(Trial& trial) override;
  void run(Trial& trial, c10::function_ref<void()> handle) override;
  [[nodiscard]] std::optional<Skip> ignores(const Operator& op) const override;
  [[nodiscard]] bool looks_within(const intercept::Call& call) const override;
  bool updates_chosen_weight(const intercept::Call& call) override;
  void call_begins() override;
  void call_ends(const intercept::Call& call, bool made_nodes, bool looked_within) override;
  void sees(const intercept::Call& call) override;
  std::function<void()> skips(const intercept::Call& call, Skip reason) override;
  void abandon(const intercept::Replay& replay) override;
  void forget(std::span<const at::Tensor> tensors) override;
  void transfers(const intercept::Transfer& transfer) override;
  /// Starts all twins afresh, so that errors do not pile up over the steps; unless results are substituted.
  void end_step(c10::function_ref<void()> judge) override;
  at::Tensor wide_value(const at::Tensor& tensor) override;

  /// What `dtype` is widened to. Unless the options say, that is float64 on a CPU, and one step wider
  /// elsewhere.
  [[nodiscard]] at::ScalarType wider(at::Device device, at::ScalarType dtype) const;
  /// Leaves an operand out of a second run.
  void bypass(const Argument& argument, const at::Tensor& tensor, bool escapes);

  /// Before a kernel: see PackedValues.
  void follow_packing(const Trial& trial);

  const RunnerContext context;
  Twins twins;
  EmptyTensors empty_tensors;  ///< in a step that does not defer
  PackedValues packed_values;  ///< likewise
  /// Where forward used each weight in this step: its update is made elsewhere, by the optimizer.
  std::unordered_map<const c10::StorageImpl*, const Place*> owners;
  std::vector<std::weak_ptr<Twin>> made_in_backward;  ///< so that its end need not look at every twin
  TwinObserver* observer = &nobody_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>
      last_uniform;  ///< what torch.rand gave, if in 16 bits

 private:
  void follow_byte_copy(const intercept::Replay& replay);
  void turn_to(const Place* place);
  void send(const at::Tensor& tensor);
  void end_backward();

  TwinObserver nobody_;
  std::mutex mutex_;                     // never held during the program's own work
  std::vector<TwinRef> sent_gradients_;  // they are judged with the others
  std::optional<at::ScalarType> dtype_;
  const Place* place_ = nullptr;  // of the kernel in progress
  std::unordered_set<const Place*> after_hidden_writes_;
  std::atomic<bool> in_backward_ = false;
  std::atomic<std::thread::id> graph_thread_ = std::this_thread::get_id();  // the last to add to the graph
};

}  // namespace freebench::perturb
