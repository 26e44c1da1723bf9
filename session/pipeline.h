// What the three pipelines share. A session chooses one, and each call of the program's goes to its check().
#pragma once

#include "handlers/handler.h"
#include "report/outcome.h"
#include "session/step_scheduler.h"

namespace freebench {

/// What outlasts the pipeline, for a session that has finished.
struct SessionContext : handlers::Context {
  using Context::Context;
  StepScheduler scheduler{*this};
  MemoryUse memory;  ///< as of the last step that has ended
};

/// It counts every call once, and lets nothing but the real operator's exceptions out.
class Pipeline : public intercept::Listener {
 public:
  explicit Pipeline(std::shared_ptr<SessionContext> context);

  void on_call(intercept::Call& call) final;
  void backward_begins(const at::Tensor& loss) final;

  /// See StepScheduler.
  virtual void begin_step(std::int64_t step, bool is_selected, bool is_on_rank);
  void end_step();
  /// The session is being paused.
  void flush();

  [[nodiscard]] virtual bool needs_step() const { return context_->step_is_selected; }
  [[nodiscard]] virtual bool checks_opaque_code() const {
    return context_->scheduler.depth() == Depth::kFull;
  }
  /// See their namesakes in Session.
  virtual void update_begins(std::span<const at::Tensor> /*weights*/) {}
  virtual at::Tensor wide_value(const at::Tensor& tensor, std::optional<at::Device> /*device*/) {
    return tensor.detach().clone();
  }

 protected:
  /// Runs the real call once, and counts it unless that throws.
  virtual void check(intercept::Call& call) = 0;
  /// Runs a call on a tensor subclass, so that the calls within it count as the program's own. Returns false
  /// for any other call.
  virtual bool passes_on(intercept::Call& call);
  /// Before a collective starts.
  virtual intercept::Collectives::OnArrival on_transfer(const intercept::Transfer& transfer) = 0;
  virtual void finish_step() = 0;

  /// `mode` if opaque code is checked now. If not, that is counted.
  intercept::OpaqueMode if_checked(intercept::OpaqueMode mode);

  const std::shared_ptr<SessionContext> context_;
  intercept::Collectives collectives_;
};

}  // namespace freebench
