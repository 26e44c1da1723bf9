#include "common/binades.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace freebench {
namespace {

struct Values {
  double size;
  int count;
};

/// Each is 1% off.
Rest rest_among(const std::vector<Values>& groups) {
  Binades binades;
  std::int64_t all = 0;
  for (const auto& [size, count] : groups) {
    const int exponent = std::ilogb(size);
    const double value = std::ldexp(size, -exponent);
    Binades one;
    one.sums.at(exponent - Binades::kLowest) = {1.0 * count, count * value, count * value * value,
                                                count * value * value / 1e4};
    merge(binades, one);
    all += count;
  }
  return rest_of(binades, all);
}

TEST(Binades, TheRestLeavesOutEveryGroupOfHugeValues) {
  const Rest rest = rest_among({{3e38, 2}, {1e9, 3}, {3, 100}});
  EXPECT_EQ(rest.count, 100);
  EXPECT_NEAR(rest.reference, 30, 1e-9);
  EXPECT_NEAR(rest.relative(), 0.01, 1e-9);
  EXPECT_TRUE(3 < rest.bound && rest.bound <= 1e9);
}

TEST(Binades, ValuesStandApartOnlyIfTheyAreLargeAndFarFromTheOthers) {
  EXPECT_EQ(rest_among({{300, 2}, {8, 100}}).count, 100);
  EXPECT_EQ(rest_among({{300, 2}, {16, 100}}).count, 0);
  EXPECT_EQ(rest_among({{200, 2}, {0.01, 100}}).count, 0);
}

TEST(Binades, AMinorityMayRiseInSmallSteps) {
  EXPECT_EQ(rest_among({{2e4, 2}, {3e3, 2}, {500, 2}, {100, 2}, {1, 100}}).count, 102);
}

TEST(Binades, AMajorityStandsApartOnlyIfItIsConstant) {
  EXPECT_EQ(rest_among({{1e4, 900}, {1, 100}}).count, 100);
  EXPECT_EQ(rest_among({{1e4, 450}, {1.5e4, 450}, {1, 100}}).count, 0);
}

TEST(Binades, OneValueMayBeSmallByChance) {
  EXPECT_EQ(rest_among({{1e4, 1}, {1, 1}}).count, 0);
  EXPECT_EQ(rest_among({{1e9, 1}, {1, 1}}).count, 1);
}

}  // namespace
}  // namespace freebench
