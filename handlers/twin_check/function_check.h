// One call of a torch.autograd.Function, from its forward to the verdict on its backward.
#pragma once

#include <functional>

#include "grad/finite_difference.h"
#include "handlers/context.h"
#include "intercept/opaque.h"

namespace freebench::handlers {

class FunctionCheck final : public intercept::BackwardCheck {
 public:
  using Flag = std::function<void(const Label&, const Operator&, const Precision&, const Verdict&)>;

  /// Within Shadow::exclusively, like all but the three functions of BackwardCheck.
  FunctionCheck(Context& context, perturb::Shadow& shadow, Flag flag, Label label, const Operator& op,
                const Function& function);

  void forward_ended(std::span<const at::Tensor> outputs) override;
  void backward_begins(std::span<const at::Tensor> cotangents) override;
  void backward_ended(std::span<const at::Tensor> gradients) override;

  /// Before a kernel's real call, and after its second run.
  void will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  void ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  /// Does work on the tape, if forward is running on this thread. It throws Skipped if a value goes round it.
  void record(c10::function_ref<void(grad::Tape&)> work);
  /// The outputs of a custom operator's Function are on the tape only once the operator's own call has ended.
  void custom_call_ended();
  /// Some call may have taken values where the twins do not follow.
  void lost_track();
  /// The step has ended, and the session may. It does nothing more.
  void end();
  [[nodiscard]] bool has_ended() const { return stage_ == Progress::kEnded; }

 private:
  enum class Progress : std::uint8_t { kForward, kWaiting, kBackward, kEnded };

  void guarded(Progress expected, c10::function_ref<void()> work);
  grad::Access pin(const at::Tensor& given);
  void check_operand(const at::Tensor& tensor);
  void check_operands(const intercept::Replay& replay);
  void take_outputs();
  at::Tensor wide_value(const at::Tensor& given);
  void judge();

  Context& context_;
  perturb::Shadow& shadow_;
  Flag flag_;
  Label label_;
  const Operator& op_;
  std::vector<std::string> names_;
  std::vector<bool> needs_gradient_;
  std::vector<bool> has_own_buffer_;
  bool is_within_custom_call_;
  grad::Tape tape_{grad::Tape::Use::kFunction};
  const Precision* precision_ = nullptr;  // the coarsest on the tape
  bool has_steps_ = false;                // see rules::DirectionalDerivatives
  grad::TapedCall call_;
  std::vector<at::Tensor> outputs_;
  std::vector<std::int64_t> updated_sizes_;
  std::vector<std::size_t> went_elsewhere_;  // arguments whose gradients were added to such a buffer
  std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<Progress> stage_ = Progress::kForward;
};

}  // namespace freebench::handlers
