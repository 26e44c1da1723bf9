#include "rules/growth.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

namespace freebench::rules {
namespace {

/// The step in which a float16 site is announced, and the one that is foretold; -1 if none is.
std::pair<std::int64_t, std::int64_t> announced(int steps, const std::function<double(int)>& largest) {
  static const std::string op = "aten.mul";
  static const Place place;
  Growth growth;
  for (int step = 0; step < steps; ++step) {
    growth.add({.op = &op, .step = step, .place = &place}, kFloat16, largest(step));
    if (const auto found = growth.end_step(step); !found.empty()) return {step, found[0].arrival};
  }
  return {-1, -1};
}

TEST(Growth, IsAnnouncedTwoHundredStepsAhead) {
  const auto [step, arrival] = announced(600, [](int each) { return 65504 * std::pow(1.01, each - 500.5); });
  EXPECT_EQ(step, 301);
  EXPECT_NEAR(arrival, 500.5, 1);
}

TEST(Growth, NeedsSixteenSteps) {
  EXPECT_EQ(announced(40, [](int each) { return 3000 * std::pow(1.1, each); }).first, 15);
}

TEST(Growth, IsNotAnnouncedFarBelowTheLimit) {
  EXPECT_EQ(announced(60, [](int each) { return 300 * std::pow(1.1, each); }).first, 28);
}

TEST(Growth, MustStandOutFromItsNoise) {
  const auto noisy = [](double noise) {
    return [=](int each) {
      return 2e4 * std::exp((0.01 * each) + (each % 4 == 0 || each % 4 == 3 ? noise : -noise));
    };
  };
  EXPECT_EQ(announced(16, noisy(0.022)).first, 15);
  EXPECT_EQ(announced(16, noisy(0.05)).first, -1);
}

TEST(Growth, ThatHasLevelledOffIsQuiet) {
  EXPECT_EQ(announced(300, [](int each) { return 1000 * std::pow(1.2, std::min(each, 9)); }).first, -1);
  EXPECT_EQ(announced(100, [](int each) { return 300 + (300.0 * each); }).first, -1);
}

TEST(Growth, LeavesMasksOut) {
  EXPECT_EQ(largest_of({.above = 3, .below = 65504}, kFloat16), 3);
  EXPECT_EQ(largest_of({.above = 3, .below = 60000}, kFloat16), 60000);
}

}  // namespace
}  // namespace freebench::rules
