// The one way that a call takes: select, prepare, the real call, the second run, measure, judge, count.
#pragma once

#include "grad/grad_check.h"
#include "handlers/handler.h"
#include "report/outcome.h"
#include "session/selector.h"

namespace freebench {

/// What outlasts the pipeline, for a session that has finished.
struct SessionContext : handlers::Context {
  using Context::Context;
  StepScheduler scheduler{*this};
};

/// It counts every call once, and lets nothing but the real operator's exceptions out.
class Pipeline final : public intercept::Listener {
 public:
  explicit Pipeline(std::shared_ptr<SessionContext> context);

  intercept::Interest interest_in(const Operator& op) override;
  void made_nodes(const Operator& op) noexcept override;
  void backward_begins(const at::Tensor& loss) override;
  intercept::OpaqueMode opaque_mode() override;
  void forget_values(std::span<const at::Tensor> tensors) override;
  std::shared_ptr<intercept::BackwardCheck> check_backward(
      const intercept::BackwardCheck::Function& function) override;
  void on_call(intercept::Call& call) override;

  /// See StepScheduler.
  void begin_step(std::int64_t step, bool is_selected, bool is_on_rank);
  void end_step();
  /// The session is being paused.
  void flush();
  /// `callback` is run, on any thread, when a step is to be checked after all.
  void on_late_check(std::function<void()> callback);

  /// Twins that are substituted must be looked after in every step.
  [[nodiscard]] bool needs_step() const { return context_->step_is_selected || keeps_twins_; }
  [[nodiscard]] bool checks_opaque_code() const {
    return type_.traits.runs_again && (keeps_twins_ || context_->scheduler.depth() == Depth::kFull);
  }
  [[nodiscard]] handlers::Handler& handler() const { return *handler_; }
  [[nodiscard]] perturb::Runner& runner() const { return *runner_; }

 private:
  friend class CallFrame;

  /// Measures a trial and hands it to the handler. It counts by itself, unless it is a kernel of `outcome`'s
  /// call.
  void judge(perturb::Trial& trial, std::shared_ptr<Outcome> outcome = nullptr);
  void check_vjp(grad::SavedCall& call, std::span<const at::Tensor> cotangents);

  std::shared_ptr<SessionContext> context_;
  const handlers::HandlerType& type_;
  bool carries_errors_;
  bool keeps_twins_;
  Selector selector_;
  std::unique_ptr<perturb::Runner> runner_;
  std::unique_ptr<handlers::Handler> handler_;
  grad::GradCheck grad_check_;
  grad::Saver saver_;
  intercept::Collectives collectives_;
  std::atomic<bool> has_passed_unnamed_ = false;
  std::mutex mutex_;  // for the next
  std::function<void()> on_late_check_;
};

}  // namespace freebench
