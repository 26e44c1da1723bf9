// Handler "check": judges the two results and leaves the program's alone.
#pragma once

#include "handlers/handler.h"
#include "rules/criteria.h"

namespace freebench::handlers {

/// Judges each call by itself, under a one-operator layer.
class CallCheck : public Handler {
 public:
  explicit CallCheck(Context& context);

  /// Measures the pairs and judges them. The result is read through the queue, and may throw Skipped there.
  virtual compare::Lazy<Measurement> handle(CheckedCall& checked);

 protected:
  /// An operator, a stage and a dtype.
  using LimitKey = std::tuple<std::string, std::string, std::string>;
  static LimitKey key_of(const CheckedCall& call) {
    return {*call.label.op, name_of(call.label.stage), std::string(call.precision->name)};
  }

  /// For the rules. It refers to the call.
  static rules::Comparison comparison(const CheckedCall& call, const ResultPair& result);
  /// Flags the results that fail.
  Measurement judge(const CheckedCall& call,
                    c10::function_ref<rules::Assessment(const rules::Comparison&)> assess);

  std::map<LimitKey, LearntLimit> limits_;  ///< from the option `limits`

 private:
  Measurement judge(const CheckedCall& call);

  bool by_ratio_;
};

}  // namespace freebench::handlers
