#include "rules/verification.h"

#include <gtest/gtest.h>

namespace freebench::rules {
namespace {

TEST(Verification, TheLimitIsTheToleranceOrWhatRoundedInputsExplain) {
  EXPECT_DOUBLE_EQ(error_limit(&kBFloat16, 0), 1.0 / 32);
  EXPECT_DOUBLE_EQ(warning_limit(&kBFloat16, 0), 1.0 / 64);
  EXPECT_DOUBLE_EQ(error_limit(&kFloat32, 0.01), 0.08);
  EXPECT_EQ(warning_limit(nullptr, 0), 0);
  EXPECT_EQ(warning_limit(nullptr, 0.1), error_limit(nullptr, 0.1));
}

TEST(Verification, WhatADtypeCannotHoldIsNoError) {
  const Distance flushed{.count = 4, .error = 1e-9, .reference = 1e-9};
  EXPECT_EQ(verified_error(flushed, flushed, kFloat16), 0);
  EXPECT_EQ(verified_error(flushed, flushed, kFloat32), 1);
  const Distance overflowed{.count = 4, .non_finite = {.infinite = 1}};
  EXPECT_EQ(verified_error(overflowed, {.count = 4, .non_finite = {.shared_infinite = 1}}, kFloat16), 0);
  EXPECT_EQ(verified_error(overflowed, overflowed, kFloat16), HUGE_VAL);
}

TEST(Verification, DropoutMayMissItsRateByChance) {
  EXPECT_TRUE(is_likely_dropout(5250, 10000, 0.5));
  EXPECT_FALSE(is_likely_dropout(5400, 10000, 0.5));
}

}  // namespace
}  // namespace freebench::rules
