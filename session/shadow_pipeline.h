// The shadow: each kernel runs again on the wider twins of its tensors. docs/development.md shows the way.
#pragma once

#include "handlers/twin_check/derivative_check.h"
#include "handlers/twin_handler.h"
#include "session/pipeline.h"
#include "session/selector.h"

namespace freebench {

class ShadowPipeline final : public Pipeline {
 public:
  using MakeHandler = c10::function_ref<std::unique_ptr<handlers::TwinHandler>(perturb::Shadow&)>;

  ShadowPipeline(std::shared_ptr<SessionContext> context, const handlers::HandlerType& type,
                 MakeHandler make);

  intercept::Interest interest_in(const Operator& op) override;
  void made_nodes(const Operator& op) noexcept override;
  intercept::OpaqueMode opaque_mode() override { return if_checked(intercept::OpaqueMode::kRehearsed); }
  void forget_values(std::span<const at::Tensor> tensors) override;
  std::shared_ptr<intercept::BackwardCheck> check_backward(
      const intercept::BackwardCheck::Function& function) override;

  void begin_step(std::int64_t step, bool is_selected, bool is_on_rank) override;
  void update_begins(std::span<const at::Tensor> weights) override;

  /// Twins that are substituted must be looked after in every step.
  [[nodiscard]] bool needs_step() const override {
    return type_.traits.substitutes || Pipeline::needs_step();
  }
  [[nodiscard]] bool checks_opaque_code() const override {
    return type_.traits.substitutes || Pipeline::checks_opaque_code();
  }
  at::Tensor wide_value(const at::Tensor& tensor, std::optional<at::Device> device) override;

 private:
  struct Frame;
  struct Kernel;

  void check(intercept::Call& call) override;
  void select(Frame& frame, const intercept::Call& call);
  void route(Frame& frame, intercept::Call& call, bool is_internal);
  void run_twice(Frame& frame, intercept::Call& call, bool is_internal);
  void proceed(Frame& frame, intercept::Call& call, Listener* inner, Kernel* kernel = nullptr);
  void gather_twins(Frame& frame, const intercept::Call& call, Kernel& kernel);
  void judge(Frame& frame, const intercept::Call& call, Kernel& kernel);
  void run_once(Frame& frame, intercept::Call& call, Skip reason);
  void name_nodes(Frame& frame, const intercept::Call& call);

  /// Errors are carried through a subclass, so the calls within it are its kernels.
  bool passes_on(intercept::Call& /*call*/) override { return false; }
  intercept::Collectives::OnArrival on_transfer(const intercept::Transfer& transfer) override;
  void finish_step() override;

  const handlers::HandlerType& type_;
  Selector selector_;
  perturb::Shadow shadow_;
  std::unique_ptr<handlers::TwinHandler> handler_;
  handlers::DerivativeCheck derivatives_;
  std::atomic<bool> has_passed_unnamed_ = false;
};

}  // namespace freebench
