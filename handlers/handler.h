// What is done with a call, and the registry of handlers.
#pragma once

#include <freebench/session.h>

#include "handlers/context.h"
#include "intercept/collectives.h"
#include "perturb/runner.h"
#include "rules/measurement.h"

namespace freebench::handlers {

using perturb::ResultPair;
using perturb::Trial;

/// Any of its functions may run on any thread.
class Handler {
 public:
  /// Names the collective in progress. Nothing if the options leave it out.
  using Select = c10::function_ref<std::optional<Label>()>;

  Handler(Context& context, perturb::Runner& runner) : context_(context), runner_(runner) {}
  virtual ~Handler() = default;

  /// Before the real call. Returns why it has no use for it after all.
  virtual std::optional<Skip> before(Trial& /*trial*/) { return std::nullopt; }
  /// Whether the pairs are to be measured for msprobe's criterion too.
  [[nodiscard]] virtual bool needs_ratio() const { return false; }
  /// Judges the measured pairs. The result is read through the queue, and may throw Skipped there.
  virtual compare::Lazy<Measurement> handle(Trial& trial) = 0;
  /// Before a collective starts. By default, a 16-bit sum over ranks is judged when it has arrived.
  virtual intercept::Collectives::OnArrival transfers(const intercept::Transfer& transfer, Select select);
  /// See intercept::check_backward. `label` is that of its backward.
  virtual std::shared_ptr<intercept::BackwardCheck> check_backward(
      const Label& /*label*/, const Operator& /*op*/, const intercept::BackwardCheck::Function& /*function*/,
      bool /*is_within_custom_call*/) {
    return nullptr;
  }
  /// A call has run only once, or a custom operator's has ended.
  virtual void passed(const intercept::Call& /*call*/) {}

  /// Also called when the session ends, within Runner::exclusively.
  virtual void end_step() { context_.queue.flush(); }

  // For a handler that runs nothing again, and so chooses its own calls.

  [[nodiscard]] virtual std::optional<Skip> ignores(const Operator& /*op*/) const { return std::nullopt; }
  /// Warnings about filters of its own that have matched nothing.
  [[nodiscard]] virtual std::vector<std::string> unmatched() const { return {}; }
  /// The session is being paused.
  virtual void flush() {}
  /// See their namesakes in Session.
  virtual void begin_module(const ModuleCall& /*call*/) {}
  virtual void end_module(const c10::IValue& /*outputs*/) {}
  virtual void save(const std::string& /*name*/, const c10::IValue& /*value*/, bool /*with_gradients*/) {}

 protected:
  /// The relative error that a tensor has now.
  virtual compare::Lazy<double> error_of(const at::Tensor& /*tensor*/) { return 0.0; }
  /// For a fault that needs to reach nothing.
  virtual void flag(const Label& label, const Operator& /*op*/, const Precision& /*precision*/,
                    const Verdict& verdict) {
    context_.report.flag(label, {&verdict, 1});
  }

  Context& context_;
  perturb::Runner& runner_;
};

struct HandlerType {
  HandlerTraits traits;
  std::unique_ptr<Handler> (*make)(Context&, perturb::Runner&);
  void (*then)(Trial&) = nullptr;  ///< what is done with each trial after Handler::handle
};

/// By name. A handler registers itself: `const bool kName = add_handler("name", {...});`
inline std::map<std::string, HandlerType>& handler_types() {
  static std::map<std::string, HandlerType> types;
  return types;
}
inline bool add_handler(const std::string& name, const HandlerType& type) {
  return handler_types().emplace(name, type).second;
}

template <class T>
std::unique_ptr<Handler> make(Context& context, perturb::Runner& runner) {
  return std::make_unique<T>(context, runner);
}

}  // namespace freebench::handlers
