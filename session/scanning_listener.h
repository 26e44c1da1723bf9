// Puts the scan for NaNs round the pipeline, in the steps that the scheduler has scanned.
#pragma once

#include "handlers/nan_catcher/nan_catcher.h"
#include "session/pipeline.h"

namespace freebench {

class ScanningListener final : public intercept::Listener {
 public:
  ScanningListener(std::shared_ptr<SessionContext> context, std::shared_ptr<Pipeline> pipeline)
      : context_(std::move(context)), pipeline_(std::move(pipeline)), catcher_(*context_) {}

  intercept::Interest interest_in(const Operator& op) override;
  void on_call(intercept::Call& call) override;
  void made_nodes(const Operator& op) noexcept override { pipeline_->made_nodes(op); }
  void backward_begins(const at::Tensor& loss) override;
  intercept::OpaqueMode opaque_mode() override;
  void forget_values(std::span<const at::Tensor> tensors) override;
  std::shared_ptr<intercept::BackwardCheck> check_backward(
      const intercept::BackwardCheck::Function& function) override {
    return pipeline_->check_backward(function);
  }

  /// After the pipeline's. With `waits`, nothing is left on a device.
  void end_step(bool waits);
  [[nodiscard]] handlers::NanCatcher& catcher() { return catcher_; }

 private:
  void check(intercept::Call& call, intercept::Interest interest);

  std::shared_ptr<SessionContext> context_;
  std::shared_ptr<Pipeline> pipeline_;
  handlers::NanCatcher catcher_;
};

}  // namespace freebench
