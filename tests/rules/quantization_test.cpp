#include "rules/quantization.h"

#include "rules/lowering.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

TEST(Quantizer, IsUnsoundBeyondTwiceWhatItsFormatExplains) {
  const double explained = 0x1p-5;  // one rounding in e4m3
  EXPECT_FALSE(assess_quantizer({&kE4M3, false, off_by(1.9 * explained)}).is_unsound);
  EXPECT_TRUE(assess_quantizer({&kE4M3, false, off_by(2.1 * explained)}).is_unsound);
  EXPECT_FALSE(assess_quantizer({&kE4M3, true, off_by(2.1 * explained)}).is_unsound);
}

TEST(Quantizer, WastesTheRangeOfIntegersIfItsValuesAreFewSteps) {
  const auto of_size = [](double steps) {
    const Distance distance = off_by(1 / std::sqrt(12) / steps, 1 << 20, 1024 * steps);
    return assess_quantizer({&kInt8, false, distance});
  };
  EXPECT_FALSE(of_size(30).is_unsound);
  EXPECT_TRUE(of_size(2).is_unsound);
}

TEST(Lowering, TakesTheMostWorkWithinTheTolerance) {
  const std::vector<Candidate> all{{0.01, 1}, {0.048, 10}, {0.02, 2}, {HUGE_VAL, 100}, {0.03, 1}};
  EXPECT_EQ(choose_lowered(all, 0.05), (std::vector<std::size_t>{0, 1}));
  EXPECT_EQ(choose_lowered(all, 0.04), (std::vector<std::size_t>{0, 2, 4}));
  EXPECT_TRUE(choose_lowered(all, 0.001).empty());
}

}  // namespace
}  // namespace freebench::rules::test
