#include "rules/runs.h"

#include "rules/rescue.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

TEST(Rescue, AllowsForOrdinaryRoundingOnlyAfterAGreatGainAndWithinBounds) {
  EXPECT_EQ(rescue_allowance(1, /*before=*/3), 1);
  EXPECT_EQ(rescue_allowance(1, /*before=*/9), 2.25);
  EXPECT_EQ(rescue_allowance(1, /*before=*/HUGE_VAL), rescue_allowance(1, /*before=*/100));
}

TEST(Rescue, ASmallerPlanMayNotUseUpTheHeadroom) {
  for (const double error : {0.0, 0.01, 0.3}) EXPECT_TRUE(has_headroom(rescue_aim(1, error), 1));
  for (const double error : {0.6, 0.9}) {
    EXPECT_GE(rescue_aim(1, error), error);
    EXPECT_LE(rescue_aim(1, error), 1);
  }
}

TEST(Rescue, FewerBytesWinUnlessTheyAreClearlySlower) {
  EXPECT_TRUE(is_cheaper({.bytes = 90, .seconds = 1.2}, {.bytes = 100, .seconds = 1}));
  EXPECT_FALSE(is_cheaper({.bytes = 90, .seconds = 5}, {.bytes = 100, .seconds = 1}));
  EXPECT_FALSE(is_cheaper({.bytes = 100, .seconds = 0.5}, {.bytes = 100, .seconds = 1}));
}

TEST(Gradient, IsNextToNothingBelowAThousandthOfTheTypical) {
  EXPECT_TRUE(is_next_to_nothing(off_by(0, 1, 0.9e-3), 1));
  EXPECT_FALSE(is_next_to_nothing(off_by(0, 1, 1.1e-3), 1));
}

TEST(Gate, TakesAnErrorThatHasDoubledForWorse) {
  EXPECT_FALSE(is_much_worse(1, 1.9));
  EXPECT_TRUE(is_much_worse(1, 2.1));
}

TEST(Records, PartBeyond128Roundoffs) {
  EXPECT_FALSE(is_new_divergence(127 * 0x1p-24, 0, kFloat32));
  EXPECT_TRUE(is_new_divergence(129 * 0x1p-24, 0, kFloat32));
  EXPECT_TRUE(is_summing_error(0.9e-14));
  EXPECT_FALSE(is_summing_error(1.1e-14));
}

TEST(Records, FailByMsprobesRule) {
  EXPECT_FALSE(tensors_differ(0.91, 0.0009));
  EXPECT_TRUE(tensors_differ(0.89, 0.0009));
  EXPECT_TRUE(tensors_differ(0.989, 0.0011));
  EXPECT_FALSE(tensors_differ(0.991, 0.99));
  EXPECT_TRUE(tensors_differ(0.991, 1.01));
}

TEST(Monitor, SuspectsALowStartOrASuddenFall) {
  EXPECT_FALSE(is_suspect_step(0.971, {}));
  EXPECT_TRUE(is_suspect_step(0.969, {}));
  EXPECT_FALSE(is_suspect_step(0.871, 0.9));
  EXPECT_TRUE(is_suspect_step(0.869, 0.9));
}

}  // namespace
}  // namespace freebench::rules::test
