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

  /// Does work on the tape, if forward is running on this thread.
  void record(c10::function_ref<void(grad::ForwardTape&)> work);
  /// The outputs of a custom operator's Function are on the tape only once the operator's own call has ended.
  void custom_call_ended();
  /// After a kernel's second run.
  void ran(const perturb::CheckedCall& checked);
  /// Some call may have taken values where the twins do not follow.
  void lost_track();
  /// The step has ended, and the session may. It does nothing more.
  void end();
  [[nodiscard]] bool has_ended() const { return stage_ == Progress::kEnded; }

 private:
  enum class Progress : std::uint8_t { kForward, kWaiting, kBackward, kEnded };

  void guarded(Progress expected, c10::function_ref<void()> work);
  void take_outputs();
  at::Tensor wide_value(const at::Tensor& tensor);
  void judge();

  Context& context_;
  perturb::Shadow& shadow_;
  Flag flag_;
  Label label_;
  const Operator& op_;
  std::vector<std::string> names_;
  std::vector<bool> needs_gradient_;
  bool is_within_custom_call_;
  std::unique_ptr<grad::ForwardTape> tape_;
  grad::TapedCall call_;
  std::vector<at::Tensor> outputs_;
  std::vector<std::int64_t> updated_sizes_;
  std::vector<std::size_t> went_elsewhere_;  // arguments whose gradients were added to such a buffer
  std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<Progress> stage_ = Progress::kForward;
};

}  // namespace freebench::handlers
