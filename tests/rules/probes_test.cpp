#include "rules/probes.h"

#include "rules/absorption.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

TEST(Repeat, MayDifferAsAtomicAdditionsDo) {
  EXPECT_FALSE(assess_repeat(0.9e-4, kFloat32, {}));
  EXPECT_TRUE(assess_repeat(1.1e-4, kFloat32, {}));
}

TEST(Chance, MustBeMissedByTheToleranceAndByMoreThanLuck) {
  EXPECT_FALSE(assess_chance(0.1, 103'000'000, 1'000'000'000, kBFloat16));
  EXPECT_TRUE(assess_chance(0.1, 104'000'000, 1'000'000'000, kBFloat16));
  EXPECT_FALSE(assess_chance(0.1, 30, 100, kBFloat16));
}

TEST(Noise, ThatMovesAPlainKernelByATenthHasMetAStep) {
  EXPECT_TRUE(is_moved_by_noise(off_by(0.09), /*may_amplify=*/false));
  EXPECT_FALSE(is_moved_by_noise(off_by(0.11), /*may_amplify=*/false));
  EXPECT_TRUE(is_moved_by_noise(off_by(0.11), /*may_amplify=*/true));
}

TEST(FiniteDifference, MustOutweighItsDoubtsAndShowOnePercent) {
  EXPECT_TRUE(is_smooth(/*gap=*/17, /*size=*/100, /*bend=*/1, /*rounding=*/0));
  EXPECT_FALSE(is_smooth(/*gap=*/15, /*size=*/100, /*bend=*/1, /*rounding=*/0));
  EXPECT_FALSE(assess_gradient(0.009, kFloat32, {}));
  EXPECT_TRUE(assess_gradient(0.011, kFloat32, {}));
}

bool absorbs(double share, std::int64_t steps, std::size_t values) {
  const Shortfall shortfall({0}, {1 - share}, {0}, {1});
  return is_absorbed({.shortfall = shortfall, .drift = 1, .steps = steps}, values, 0.25);
}

TEST(Update, IsAbsorbedFromItsSecondStepAndBeyondChance) {
  EXPECT_TRUE(absorbs(0.26, 2, 1024));
  EXPECT_FALSE(absorbs(0.26, 1, 1024));
  EXPECT_TRUE(absorbs(0.51, 2, 8));
  EXPECT_FALSE(absorbs(0.49, 2, 8));
}

TEST(Update, IsCompensatedByASmallTensorWithTheMirrorOfItsError) {
  EXPECT_TRUE(compensates({-0.76}, {1}));
  EXPECT_FALSE(compensates({-0.74}, {1}));
  EXPECT_TRUE(may_compensate({.absolute = 1, .norm = 12}, {.absolute = 1, .norm = 100}));
  EXPECT_FALSE(may_compensate({.absolute = 1, .norm = 13}, {.absolute = 1, .norm = 100}));
}

}  // namespace
}  // namespace freebench::rules::test
