#include "rules/custom_backward.h"

#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

DirectionalDerivatives times(double factor) {
  return {.argument = "x", .claimed = {3 * factor, 4 * factor}, .measured = {3, 4}};
}

TEST(DirectionalDerivatives, MayDifferByTheTolerance) {
  EXPECT_FALSE(assess_derivatives(times(1.0004), kFloat32, {}));
  EXPECT_TRUE(assess_derivatives(times(1.002), kFloat32, {})
                  .value_or(Verdict())
                  .evidence.ends_with("0.2% off the true derivative."));
  EXPECT_FALSE(assess_derivatives(times(1.03), kBFloat16, {}));
  EXPECT_FALSE(assess_derivatives(times(1.4), kFloat32, 0.5));
}

TEST(DirectionalDerivatives, MustDifferByMoreThanTheirDoubt) {
  DirectionalDerivatives derivatives = times(2);
  derivatives.uncertainty = 5.0 / 15;
  EXPECT_FALSE(assess_derivatives(derivatives, kFloat32, {}));
  derivatives.uncertainty = 5.0 / 17;
  EXPECT_TRUE(assess_derivatives(derivatives, kFloat32, {}));
}

TEST(DirectionalDerivatives, AreExcusedWhereForwardHasSteps) {
  DirectionalDerivatives derivatives = times(2);
  EXPECT_EQ(assess_derivatives(derivatives, kFloat32, {}).value_or(Verdict{.excuse = "none"}).excuse, "");
  derivatives.has_steps = true;
  EXPECT_NE(assess_derivatives(derivatives, kFloat32, {}).value_or(Verdict()).excuse, "");
}

}  // namespace
}  // namespace freebench::rules::test
