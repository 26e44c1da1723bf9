// What judges the kernels of the shadow.
#pragma once

#include "handlers/handler.h"
#include "perturb/shadow/twin_run.h"

namespace freebench::handlers {

class TwinHandler : public Handler, protected perturb::TwinObserver {
 public:
  /// Runs once the pairs are measured. Its result is read through the queue, and may throw Skipped there.
  using Judge = std::function<compare::Lazy<Measurement>()>;

  TwinHandler(Context& context, perturb::Shadow& shadow) : Handler(context), shadow_(shadow) {
    shadow.observer = this;
  }

  void exclusively(c10::function_ref<void()> work) final { shadow_.exclusively(work); }

  /// Before the real call, when the twins have been gathered. Both arguments outlast the result.
  virtual Judge before(CheckedCall& checked, perturb::TwinRun& run) = 0;
  /// A call has run only once, or a custom operator's has ended.
  virtual void passed(const intercept::Call& /*call*/) {}
  /// Under a trace, before a collective starts. Null if no twin is to come of it.
  virtual intercept::Collectives::OnArrival cross(const intercept::Transfer& /*transfer*/,
                                                  const Label& /*label*/) {
    return nullptr;
  }

  /// Likewise before end_step(), and outside Shadow::exclusively.
  virtual void trace_step() {}

  /// See Session::update_begins.
  virtual void update_begins(std::span<const at::Tensor> /*weights*/) {}

  /// See intercept::check_backward. `label` is that of its backward.
  virtual std::shared_ptr<intercept::BackwardCheck> check_backward(
      const Label& /*label*/, const Operator& /*op*/,
      const intercept::BackwardCheck::Function& /*function*/) {
    return nullptr;
  }

 protected:
  perturb::Shadow& shadow_;
};

}  // namespace freebench::handlers
