// A way of checking a program's calls.
#pragma once

#include <freebench/session.h>

#include <memory>

#include "intercept/hook.h"
#include "session/context.h"

namespace freebench {

/// It enters every call in the ledger once, and lets nothing but the real operator's exceptions out.
class Checker : public intercept::Listener {
 public:
  /// Also called when the session ends. Runs within an Aside, and settles the agenda.
  virtual void end_step() = 0;

  void backward_begins(const at::Tensor& loss) final {
    if (on_backward) on_backward(loss);
  }
  std::function<void(const at::Tensor& loss)> on_backward;

  /// Runs `work` while no other thread is in the middle of judging a call.
  virtual void exclusively(const std::function<void()>& work) { work(); }

  /// Warnings about filters of its own that have matched nothing.
  [[nodiscard]] virtual std::vector<std::string> idle_filters() const { return {}; }

  /// The session is being paused. Runs within an Aside.
  virtual void flush() {}

  // See their namesakes in Session.
  virtual void begin_module(const ModuleCall& /*call*/) {}
  virtual void end_module(const c10::IValue& /*outputs*/) {}
  virtual void save(const std::string& /*name*/, const c10::IValue& /*value*/, bool /*with_gradients*/) {}
  virtual at::Tensor wide_value(const at::Tensor& tensor) { return tensor.detach().clone(); }
};

/// Runs each call again by itself, as a layer alters it.
std::shared_ptr<Checker> make_one_operator_checker(std::shared_ptr<Context> context);

/// Runs each call again on wider twins that are carried from call to call.
std::shared_ptr<Checker> make_shadow_checker(std::shared_ptr<Context> context);

/// Runs nothing again, and writes down what each call was given and gave.
std::shared_ptr<Checker> make_recorder(std::shared_ptr<Context> context);

/// Runs the real operator of a call that was to be checked. If it throws, the call counts as skipped.
inline void proceed_or_count(intercept::Call& call, Ledger& ledger, intercept::Listener* inner = nullptr) {
  try {
    call.proceed(inner);
  } catch (...) {
    ledger.skipped(Skip::kRaised);
    throw;
  }
}

}  // namespace freebench
