// What is done with a call that has run twice, and the registry of handlers.
#pragma once

#include "common/traits.h"
#include "handlers/context.h"
#include "intercept/collectives.h"
#include "intercept/internal_ops_guard.h"
#include "perturb/checked_call.h"
#include "rules/measurement.h"

namespace freebench::handlers {

using perturb::CheckedCall;
using perturb::ResultPair;

/// Measures each pair in one pass. `for_ratio` adds what msprobe's criterion needs.
void measure(CheckedCall& checked, compare::DeferredQueue& queue, bool for_ratio = false);

/// What CallCheck and TwinHandler have in common. Any of its functions may run on any thread.
class Handler {
 public:
  explicit Handler(Context& context) : context_(context) {}
  virtual ~Handler() = default;

  /// Before a collective starts: a 16-bit sum over ranks is judged when it has arrived. `select` names the
  /// collective, or gives nothing if the options leave it out.
  intercept::Collectives::OnArrival check_sum(const intercept::Transfer& transfer,
                                              c10::function_ref<std::optional<Label>()> select);
  /// Also called when the session ends.
  virtual void end_step() { context_.queue.flush(); }
  /// For a fault that needs to reach nothing.
  virtual void flag(const Label& label, const Operator& /*op*/, const Precision& /*precision*/,
                    const Verdict& verdict) {
    context_.report.flag(label, {&verdict, 1});
  }
  /// Runs freebench's own work, within an InternalOpsGuard.
  virtual void exclusively(c10::function_ref<void()> work) {
    const intercept::InternalOpsGuard internal;
    work();
  }

 protected:
  /// The relative error that a tensor has now.
  virtual compare::Lazy<double> error_of(const at::Tensor& /*tensor*/) { return 0.0; }

  Context& context_;
};

class CallCheck;

struct HandlerType {
  HandlerTraits traits;
  void (*then)(CheckedCall&) = nullptr;  ///< what is done with each call once it has been judged
  /// Its own judge under a one-operator layer; null for CallCheck itself.
  std::unique_ptr<CallCheck> (*make)(Context&) = nullptr;
};

/// By name. A handler registers itself: `const bool kName = add_handler("name", {...});`
inline std::map<std::string, HandlerType>& handler_types() {
  static std::map<std::string, HandlerType> types;
  return types;
}
inline bool add_handler(const std::string& name, const HandlerType& type) {
  return handler_types().emplace(name, type).second;
}

}  // namespace freebench::handlers
