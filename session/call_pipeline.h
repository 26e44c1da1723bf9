// One call at a time: each runs again by itself under each layer, and later so does its vjp.
#pragma once

#include "grad/saver.h"
#include "handlers/check.h"
#include "session/pipeline.h"
#include "session/selector.h"

namespace freebench {

class CallPipeline final : public Pipeline {
 public:
  CallPipeline(std::shared_ptr<SessionContext> context, const handlers::HandlerType& type);

  intercept::Interest interest_in(const Operator& op) override;
  intercept::OpaqueMode opaque_mode() override { return if_checked(intercept::OpaqueMode::kWhole); }
  void begin_step(std::int64_t step, bool is_selected, bool is_on_rank) override;

 private:
  void check(intercept::Call& call) override;
  void run_twice(intercept::Call& call, Selection& selection, Outcome& outcome);
  /// Before the real call, and after it. Each returns why there is to be no second run.
  std::optional<Skip> prepare(intercept::Replay& replay, Selection& selection);
  std::optional<Skip> finish(const intercept::Call& call, intercept::Replay& replay,
                             const Selection& selection);
  void run_layers(perturb::CheckedCall checked);
  void check_vjp(grad::SavedCall& call, std::span<const at::Tensor> cotangents);

  intercept::Collectives::OnArrival on_transfer(const intercept::Transfer& transfer) override;
  void finish_step() override;

  const handlers::HandlerType& type_;
  std::vector<perturb::RegisteredLayer> layers_;
  Selector selector_;
  std::unique_ptr<handlers::CallCheck> handler_;
  grad::Saver saver_;
};

}  // namespace freebench
