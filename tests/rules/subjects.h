// Numbers for the rules to judge.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <deque>

#include "rules/culprit.h"
#include "rules/propagation.h"
#include "rules/trail.h"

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

/// A program of float16 kernels, each at a line of its own, whose results are as far off as the test says.
class Program final : Experiments {
 public:
  ErrorState call(int line, std::initializer_list<Family> families, const Distance& distance,
                  const std::vector<ErrorState>& inputs = {}) {
    const Operator& op = operators_.emplace_back(operator_of(families));
    places[line].line = line;
    kernel =
        std::make_shared<const Kernel>(Kernel{{.op = op.name, .place = &places[line]}, &op, &op, &kFloat16});
    std::vector<const ErrorState*> pointers;
    pointers.reserve(inputs.size());
    for (const ErrorState& input : inputs) pointers.push_back(&input);
    return propagate({kernel, *this, pointers, {}, kFloat16, kFloat64, distance}, pending_);
  }

  std::map<int, Place> places;
  KernelRef kernel;  ///< the last

 private:
  [[nodiscard]] bool has_tensors() const override { return true; }
  [[nodiscard]] std::optional<Distance> on_real_inputs() const override { return std::nullopt; }
  [[nodiscard]] std::optional<Distance> with_same_underflow() const override { return std::nullopt; }
  [[nodiscard]] std::size_t operand_count() const override { return 2; }
  [[nodiscard]] InputValues input_values() const override { return {}; }

  std::deque<Operator> operators_;
  Options options_;
  PendingFindings pending_{options_, false, [](const Cause&, const Verdict&) {}};
};

/// What the trail alone makes of a result's error.
inline Cause culprit_of(const ErrorState& state) {
  const Trail trail(std::array{Source{state.trail}});
  const std::optional<Route> route = trail.likeliest_route();
  return route ? culprit_on(*route) : Cause();
}

}  // namespace freebench::rules::test
