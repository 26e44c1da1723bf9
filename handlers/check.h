// Handler "check": judges the two results and leaves the program's alone.
#pragma once

#include "handlers/handler.h"
#include "rules/criteria.h"

namespace freebench::handlers {

/// A TwinCheck for the shadow, and a CallCheck for any other layer.
std::unique_ptr<Handler> make_check(Context& context, perturb::Runner& runner);

/// Measures each pair in one pass.
void measure(Trial& trial, bool for_ratio, compare::Readout* readout);

/// Judges each call by itself.
class CallCheck : public Handler {
 public:
  CallCheck(Context& context, perturb::Runner& runner);

  [[nodiscard]] bool needs_ratio() const override { return by_ratio_; }
  compare::Lazy<Measurement> handle(Trial& trial) override;

 protected:
  /// An operator, a stage and a dtype.
  using LimitKey = std::tuple<std::string, std::string, std::string>;
  static LimitKey key_of(const Trial& call) {
    return {*call.label.op, name_of(call.label.stage), std::string(call.precision->name)};
  }

  /// For the rules. It refers to the trial.
  static rules::Comparison comparison(const Trial& call, const ResultPair& result);
  /// Flags the results that fail.
  Measurement judge(const Trial& call, c10::function_ref<rules::Assessment(const rules::Comparison&)> assess);

  std::map<LimitKey, LearntLimit> limits_;  ///< from the option `limits`

 private:
  Measurement judge(const Trial& call);

  bool by_ratio_;
};

}  // namespace freebench::handlers
