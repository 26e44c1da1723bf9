#include "rules/harm.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace freebench::rules {
namespace {

/// A gradient of random values, scaled by `scale` and then disturbed.
HarmForecast::Step step_with(std::mt19937& chance, double noise, double bias, double scale = 1) {
  std::normal_distribution<double> normal;
  SampledGradient gradient{.name = "weight"};
  Sample error;
  for (int i = 0; i < 1024; ++i) {
    const double wide = gradient.wide.emplace_back(normal(chance));
    error.push_back(gradient.real.emplace_back((scale * wide) + (noise * normal(chance)) + bias) - wide);
  }
  gradient.distance = {.count = 1024,
                       .error = std::sqrt(dot(error, error)),
                       .reference = std::sqrt(dot(gradient.wide, gradient.wide)),
                       .along = dot(error, gradient.wide)};
  return {.gradients = {gradient}};
}

class Forecast : public testing::Test {
 protected:
  void add(int steps, double noise, double bias, double scale = 1, double floor = 0) {
    for (int i = 0; i < steps; ++i) {
      HarmForecast::Step step = step_with(chance_, noise, bias, scale);
      step.floor = floor;
      forecast_.add(step);
    }
  }
  [[nodiscard]] Harm harm() const { return forecast_.harm(); }

 private:
  std::mt19937 chance_{0};  // NOLINT(*-msc*, *-random-generator-seed)
  HarmForecast forecast_;
};

TEST_F(Forecast, NoiseAloneIsNeverCalledHarmfulHoweverOftenItIsLookedAt) {
  for (int look = 0; look < 300; ++look) {
    add(1, 0.3, 0);
    ASSERT_NE(harm().verdict, "harmful");
  }
  EXPECT_EQ(harm().verdict, "harmless");
}

TEST_F(Forecast, APlainScaleIsNoError) {
  add(16, 0, 0, 0.6);
  EXPECT_NEAR(harm().noise + harm().bias, 0, 1e-6);
}

TEST_F(Forecast, AGradientThatIsGoneIsNoPlainScale) {
  add(16, 0, 0, 0);
  EXPECT_EQ(harm().verdict, "harmful");
}

TEST_F(Forecast, AnErrorAtItsFloorDoesNoHarm) {
  add(16, 0, 0.15, 1, 0.1);
  EXPECT_EQ(harm().verdict, "harmless");
}

TEST_F(Forecast, AHarmfulStretchIsFoundLateInARunAndRemembered) {
  add(200, 0.05, 0);
  add(40, 0.05, 0.2);
  add(200, 0.05, 0);
  EXPECT_EQ(harm().verdict, "harmful");
  EXPECT_NEAR(harm().bias, 0.2, 0.04);
}

}  // namespace
}  // namespace freebench::rules
