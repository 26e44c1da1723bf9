// Numbers for the rules to judge. Tests spell thresholds out, so that a change of one fails them.
#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "rules/propagation.h"

namespace freebench::rules::test {

/// One rounding in float16.
inline constexpr double kRounding = 0x1p-12;

inline Distance off_by(double error, std::int64_t count = 1 << 20, double norm = 1) {
  return {.count = count, .error = error * norm, .reference = norm};
}

inline Operator operator_of(std::initializer_list<Family> families = {}) {
  static const std::string name = "aten.op";
  Operator op{.name = &name};
  for (const Family family : families) op.families.set(static_cast<std::size_t>(family));
  return op;
}

/// An input whose error is ordinary.
inline ErrorState rounded(double error = kRounding) {
  return {.error = error,
          .absolute = error,
          .norm = 1,
          .count = 1 << 20,
          .ordinary = error,
          .precision = &kFloat16};
}

/// A kernel whose experiments have the answers that the test gives them.
struct Subject final : Experiments {
  explicit Subject(std::initializer_list<Family> families = {}, const Precision& precision = kFloat16)
      : op(operator_of(families)) {
    kernel = std::make_shared<const Kernel>(Kernel{{.op = op.name, .place = &place}, &op, &op, &precision});
  }

  /// Each call is a step of its own.
  ErrorState gives(const Distance& distance, const std::vector<ErrorState>& inputs = {}) {
    usual.begin(usual.step() + 1);
    std::vector<const ErrorState*> pointers;
    pointers.reserve(inputs.size());
    for (const ErrorState& input : inputs) pointers.push_back(&input);
    return propagate({kernel, *this, pointers, {}, *kernel->precision, kFloat64, distance, &usual}, pending);
  }

  /// An input with an error that has a cause.
  ErrorState tainted(double error) {
    ErrorState state = rounded();
    state.error = state.absolute = error;
    state.cause = pending.add({.origin = kernel, .amplified_at = kernel, .error = error, .gain = HUGE_VAL});
    return state;
  }

  [[nodiscard]] bool has_tensors() const override { return true; }
  [[nodiscard]] std::optional<Distance> on_real_inputs() const override { return off_by(own_error); }
  [[nodiscard]] std::optional<Distance> with_same_underflow() const override { return std::nullopt; }
  [[nodiscard]] bool is_mostly_underflow(const Distance& /*distance*/) const override { return false; }
  [[nodiscard]] std::size_t operand_count() const override { return operands; }
  [[nodiscard]] bool has_floating_operand() const override { return reads_floats; }
  [[nodiscard]] InputValues input_values() const override { return values; }
  [[nodiscard]] double error_of_small_views() const override { return view_error; }
  [[nodiscard]] std::pair<double, std::int64_t> only_operand() const override { return {1, 1000}; }

  Operator op;
  Place place;
  KernelRef kernel;
  Options options;
  std::vector<Verdict> verdicts;
  PendingFindings pending{options, false,
                          [this](const Cause&, const Verdict& verdict) { verdicts.push_back(verdict); }};
  double own_error = 0;
  double view_error = 0;
  UsualSize usual;
  std::size_t operands = 2;
  bool reads_floats = true;
  InputValues values;
};

}  // namespace freebench::rules::test
