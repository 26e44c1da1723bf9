#include "rules/agreement.h"

#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

bool is_mismatch(const std::vector<ResultGap>& results, const Precision& program = kBFloat16) {
  return gap_of(results, program, kFloat64, least_mismatch(program, kFloat64, false)).is_mismatch;
}

TEST(Agreement, TwinsMayDifferByConstantsInFloat32) {
  EXPECT_FALSE(is_mismatch({{off_by(4e-7), off_by(4e-3), 4e-3}}));
  EXPECT_TRUE(is_mismatch({{off_by(6e-7), off_by(4e-3), 4e-3}}));
  EXPECT_TRUE(is_mismatch({{off_by(4e-7), off_by(4e-7)}}, kFloat64));
}

TEST(Agreement, AResultThatIsZeroButForRoundingIsNoMismatch) {
  EXPECT_FALSE(is_mismatch({{off_by(1, 64, 1e-16), off_by(1, 64, 1e-3), 1e-3}}));
  EXPECT_TRUE(is_mismatch({{off_by(1, 64, 1e-5), off_by(1, 64, 1e-3), 1e-3}}));
  EXPECT_FALSE(is_mismatch({{off_by(1, 64, 1e-16)}, {off_by(0, 64)}}, kFloat64));
}

TEST(Agreement, ValuesMatterFromAMillionthOfTheDifference) {
  EXPECT_FALSE(matters(0.9e-6, 1));
  EXPECT_TRUE(matters(1.1e-6, 1));
}

}  // namespace
}  // namespace freebench::rules::test
