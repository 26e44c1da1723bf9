// The layer "shadow": each kernel runs a second time on the wider twins of its tensors.
//
// Note [The shadow works on kernels]
// The hook sees calls as users know them, and findings are named after those. But the twins follow the
// kernels within each call: autocast's casts and a composite's parts. So whatever autograd saves has a twin,
// and backward is as wide as forward.
#pragma once

#include <freebench/host.h>
#include <freebench/options.h>

#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "intercept/transfer.h"
#include "perturb/checked_call.h"
#include "perturb/memory/memory.h"
#include "perturb/shadow/empty_tensors.h"
#include "perturb/shadow/packed_values.h"
#include "perturb/shadow/samples.h"
#include "perturb/shadow/twins.h"

namespace freebench::perturb {

/// Why the twins miss some of what the program computes.
enum class Gap : std::uint8_t {
  kUnchecked,      ///< a kernel that computes has run only once
  kWrittenUnseen,  ///< a kernel is about to read what was written behind the dispatcher's back
  kLevelsLost,     ///< quantised values go where their twins cannot follow, such as into bit operations
  kReinterpreted,  ///< a kernel reads floating values as another dtype
  kSampled,        ///< autograd records a kernel that reads what was followed only on a sample
};

/// Hears, within Shadow::exclusively, what becomes of the twins outside their second runs.
class TwinObserver {
 public:
  virtual ~TwinObserver() = default;

  virtual void on_gap(Gap gap) = 0;
  /// The program has copied the bytes of a whole storage.
  virtual void copied(const CheckedCall& /*copy*/, const TwinRef& /*source*/, const TwinRef& /*target*/) {}
  /// `sample` holds some of the values of `whole`; see Note [An update is checked on a sample].
  virtual void sampled(Twin& /*whole*/, Twin& /*sample*/) {}
  /// The program reads the tensor's values.
  virtual void is_read(const at::Tensor& /*tensor*/, Twin* /*twin*/) {}
  /// The program takes its norm or asks whether it is close to another; or, with `if_magnitude`, it reduces
  /// or compares it.
  virtual void is_measured(Twin& /*twin*/, bool /*if_magnitude*/) {}
  /// The tensor goes into a call that runs only once, so nothing more can be known of its error.
  virtual void escapes(Twin& /*twin*/) {}
  /// The program's own choices have decided a shape or an order, and the twin's were set aside.
  virtual void not_followed(Twin& /*choices*/) {}
  /// Quantised values have come back from bit operations, in the tensor whose twin this now is.
  virtual void unpacked(Twin& /*twin*/, const PackedValues::Match& /*match*/) {}
  /// See Note [Hidden writes on a device].
  virtual void may_be_stale(Twin& /*twin*/, const compare::Lazy<bool>& /*is_stale*/) {}
  /// The program has made the tensor from an array or a list.
  virtual void is_given(const at::Tensor& /*tensor*/) {}
  /// A backward pass begins at this number.
  virtual void is_root(Twin& /*loss*/) {}
  /// A backward pass has given these. They start afresh, so the optimizer answers for its own arithmetic
  /// alone.
  virtual void gradients_done(std::span<const TwinRef> /*gradients*/) {}
  /// Before that, autograd has given a leaf its gradient.
  virtual void gradient_arrived(const at::Tensor& /*leaf*/) {}

  /// Or the program is about to use those in `of_leaves`. `is_in_hook`: a leaf's own hook does.
  virtual void gradient_handed_over(const TwinRef& /*gradient*/, bool /*is_in_hook*/) {}

  /// Or one goes to other ranks, and loses its twin.
  virtual void gradient_sent(Twin& /*gradient*/) {}
  /// Other values go to other ranks, and their twin does not.
  virtual void values_sent(Twin& /*twin*/) {}
  virtual void gradients_summed_over_ranks() {}
  /// `skips` is true if the loss scaler has found an overflow while it scales up.
  virtual void scaler_checked(const at::Tensor& /*skips*/) {}
  virtual void scaler_updated() {}
  /// All twins are gone, for lack of memory. It lets go of its own tensors too.
  virtual void dropped(std::int64_t /*twins*/) {}
};

/// It must hear of all that touches a twin's values. Safe to use from several threads.
class Shadow {
 public:
  struct Context {
    const Options& options;
    bool substitutes;  ///< the program goes on with the twins' values
    Host& host;
    compare::DeferredQueue& queue;
    SkipCounter& counter;
    std::function<void(const std::string&)> warn;
  };

  explicit Shadow(const Context& given);
  ~Shadow();
  Shadow(const Shadow&) = delete;
  Shadow& operator=(const Shadow&) = delete;

  /// Runs freebench's own work, within an InternalOpsGuard and on one thread at a time.
  void exclusively(c10::function_ref<void()> work);
  /// Runs work that needs the measurements so far, now or when they are there.
  void then(const std::string& op, const auto& work) {
    context.queue.may_defer() ? exclusively([&] { context.queue.then(op, work); }) : work();
  }

  /// Why it has no use for any call of the operator.
  [[nodiscard]] static std::optional<Skip> ignores(const Operator& op);
  /// Whether it follows the kernels within the call instead of the call.
  [[nodiscard]] static bool looks_within(const intercept::Call& call);
  bool updates_chosen_weight(const intercept::Call& call);

  /// Around each call of the program's.
  /// The first returns the leaf whose gradient the call sets, or null, for the second.
  const at::Tensor* call_begins(const intercept::Call& call);
  void call_ends(const intercept::Call& call, const at::Tensor* leaf, bool made_nodes, bool looked_within);
  /// Before each call and each kernel.
  void on_call(const intercept::Call& call);
  /// Before one that runs only once. It may return work for after it.
  std::function<void()> on_skipped(const intercept::Call& call, Skip reason);
  /// After one whose second run came to nothing.
  void on_rerun_failed(const intercept::Replay& replay);

  /// With `is_followed`, its results will get twins when they arrive.
  void on_transfer(const intercept::Transfer& transfer, bool is_followed);
  /// These have new values, from code that it has not seen.
  void forget(std::span<const at::Tensor> tensors);
  /// Starts all twins afresh, so that errors do not pile up over the steps; unless results are substituted.
  /// `judge` is the handler's end of the step.
  void end_step(c10::function_ref<void()> judge);
  at::Tensor wide_value(const at::Tensor& tensor, at::Device device);

  /// What `dtype` is widened to. Unless the options say, that is one step wider.
  [[nodiscard]] at::ScalarType wider(at::Device device, at::ScalarType dtype) const;
  /// An operator writes it. Unless that is a sampled call, its samples are over.
  void is_written(const at::Tensor& tensor, bool is_sampled = false);
  /// Leaves an operand out of a second run.
  void bypass(const Argument& argument, const at::Tensor& tensor, bool escapes);

  /// The program's call needs a device's memory. With Need::kLastChance, the twins are dropped.
  void give_way_on_device(Need need);
  /// Gives way beforehand, unless so much is free.
  void leave_room_for(std::int64_t bytes);

  /// Says where the kernel in progress is.
  void turn_to(const Place* place);
  /// After a kernel, which may have copied the bytes of a whole storage.
  void follow_byte_copy(const CheckedCall& checked);
  /// Before a kernel: see PackedValues.
  void follow_packing(const CheckedCall& checked);

  const Context context;
  Memory memory;
  Twins twins;
  Samples samples{*this};
  EmptyTensors empty_tensors;
  PackedValues packed_values;  ///< in a step that does not defer

  /// Of some weights that an optimizer has begun to update: those that no operator has written since.
  std::vector<const c10::StorageImpl*> unwritten_weights;
  /// Where forward used each weight in this step: its update is made elsewhere, by the optimizer.
  std::unordered_map<const c10::StorageImpl*, const Place*> owners;
  std::vector<std::weak_ptr<Twin>> made_in_backward;  ///< so that its end need not look at every twin
  TwinObserver* observer = nullptr;
  bool keeps_gradients = false;  ///< gradients keep their twins when their backward pass has ended
  bool may_use_host = true;      ///< for a call that is too large for its device
  bool keeps_digits = false;     ///< no twin becomes a residue
  bool quantizes_twins = false;  ///< as their tensors are; see Note [Twins pass through quantisation]
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>
      last_uniform;  ///< what torch.rand gave, if in 16 bits

 private:
  std::function<void()> after_factory(const intercept::Call& call);
  std::function<void()> after_unscaling(const intercept::Call& call);
  void send(const at::Tensor& tensor);
  void hand_over(const intercept::Call& call, bool is_in_hook);
  void note_gradient(const at::Tensor& leaf, const at::Tensor& gradient);
  void end_backward();
  void give_way_on_host(Need need, std::int64_t bytes);

  std::shared_ptr<Tenant> tenant_;
  std::mutex mutex_;                     // never held during the program's own work
  std::vector<TwinRef> sent_gradients_;  // they are judged with the others
  std::optional<at::ScalarType> dtype_;
  bool has_warned_of_disk_ = false;
  const Place* place_ = nullptr;  // of the kernel in progress
  std::unordered_set<const Place*> after_hidden_writes_;
  std::pair<const c10::TensorImpl*, std::weak_ptr<Twin>> last_gradient_;  // with its leaf
  std::atomic<bool> has_gradients_of_leaves_ = false;
  std::atomic<bool> is_between_passes_ = false;  // of this step
  std::atomic<bool> scaler_has_checked_ = false;
  std::atomic<bool> in_backward_ = false;
  std::atomic<std::thread::id> graph_thread_ = std::this_thread::get_id();  // the last to add to the graph
};

}  // namespace freebench::perturb
