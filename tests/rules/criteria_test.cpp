#include "rules/criteria.h"

#include "rules/kinds.h"
#include "rules/measurement.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

const Operator kPlain = operator_of();

Comparison compared(const Measures& measured, const Precision& precision,
                    Expectation expectation = Expectation::kWider, const Operator& op = kPlain) {
  return {.op = op,
          .stage = Stage::kForward,
          .expectation = expectation,
          .call = precision,
          .own = precision,
          .measured = measured,
          .is_mostly_underflow = [] { return false; }};
}

bool fails(const Distance& distance, const Precision& precision, double perturbation = 0) {
  const Measures measured{distance};
  Comparison comparison = compared(measured, precision);
  comparison.perturbation = perturbation;
  return assess_calibrated(comparison, {}).verdict.has_value();
}

TEST(Calibrated, ToleratesEightRoundoffsAndNeverLessThanTheLeastTolerance) {
  EXPECT_FALSE(fails(off_by(0.031), kBFloat16));
  EXPECT_TRUE(fails(off_by(0.032), kBFloat16));
  EXPECT_FALSE(fails(off_by(4.9e-4), kFloat32));
  EXPECT_TRUE(fails(off_by(5.1e-4), kFloat32));
}

TEST(Calibrated, CountsAnEighthOfTheWorstBlock) {
  EXPECT_FALSE(fails({.reference = 1, .worst_block = 3.9e-3}, kFloat32));
  EXPECT_TRUE(fails({.error = 1e-9, .reference = 1, .worst_block = 4.1e-3}, kFloat32));
  EXPECT_DOUBLE_EQ(finite_error({.reference = 1, .worst_block = 0.8}), 0.1);
}

TEST(Calibrated, ToleratesSixteenTimesThePerturbation) {
  EXPECT_FALSE(fails(off_by(0.159), kFloat32, 0.01));
  EXPECT_TRUE(fails(off_by(0.161), kFloat32, 0.01));
}

TEST(Ratio, HasMsprobesLimitForEachDtype) {
  for (const auto& [precision, limit] :
       {std::pair(&kFloat16, 2e-3), {&kBFloat16, 4e-3}, {&kFloat32, 2e-4}, {&kFloat64, 2e-4}}) {
    EXPECT_FALSE(assess_ratio(compared({.ratio = {.excess = 0.99 * limit}}, *precision)).verdict);
    EXPECT_TRUE(assess_ratio(compared({.ratio = {.excess = 1.01 * limit}}, *precision)).verdict);
  }
  EXPECT_EQ(ratio_floor(Stage::kBackward, kFloat32), 1e-3);
  EXPECT_DOUBLE_EQ(ratio_floor(Stage::kForward, kFloat32), 1e-4);
}

TEST(Ratio, HasMsprobesLimitsAgainstTheCpu) {
  const auto is_off = [](const ScaledError& error, const Precision& precision) {
    return assess_ratio(compared({.scaled_error = error}, precision, Expectation::kReference))
        .verdict.has_value();
  };
  for (const auto& [precision, limit] :
       {std::pair(&kFloat16, 0x1p-11), {&kBFloat16, 0x1p-8}, {&kFloat32, 0x1p-14}, {&kFloat64, 0x1p-14}}) {
    EXPECT_FALSE(is_off({.worst = 0.99 * limit}, *precision));
    EXPECT_TRUE(is_off({.worst = 1.01 * limit}, *precision));
  }
  EXPECT_FALSE(is_off({.mean = 0.99e-4}, kFloat16));
  EXPECT_TRUE(is_off({.mean = 1.01e-4}, kFloat16));
}

TEST(Preheat, DoublesItsExcessAboveItsFirstLimitAndHalvesItBelow) {
  for (const auto& [ratio, limit] : {std::pair(2.04, 1.525), {2.06, 3.1}}) {
    LearntLimit learnt{.limit = kFirstPreheatLimit};
    adjust_limit(learnt, kFloat16, std::array{ratio}, {});
    EXPECT_DOUBLE_EQ(learnt.limit, limit);
  }
}

TEST(Reduction, AbsorbsFromAQuarterOfAtLeastEightValues) {
  const auto absorbs = [](double share, int count) {
    return assess_reduction({.absorbed = share}, kBFloat16, count, 0, {}).value_or(Verdict()).kind ==
           Kind::kAbsorption;
  };
  EXPECT_TRUE(absorbs(0.26, 8));
  EXPECT_FALSE(absorbs(0.24, 8));
  EXPECT_FALSE(absorbs(0.26, 7));
}

TEST(Kind, OfAKernelsOwnErrorIsTheSameWithAndWithoutTheShadow) {
  for (const auto& [family, kind] : {std::pair(Family::kAccumulates, Kind::kAbsorption),
                                     {Family::kProducts, Kind::kCancellation},
                                     {Family::kSolvers, Kind::kIllConditioned},
                                     {Family::kScales, Kind::kInaccurateKernel}}) {
    Program program;
    EXPECT_EQ(culprit_of(program.call(1, {family}, off_by(0.1))).kind, kind);
    EXPECT_EQ(
        assess_calibrated(compared({off_by(0.1)}, kFloat16, Expectation::kWider, *program.kernel->op), {})
            .verdict.value_or(Verdict())
            .kind,
        kind);
  }
}

TEST(Kind, IsThatOfTheSymptomWhichBringsTheOthersAbout) {
  EXPECT_EQ(classify({.exceeds_range = true, .is_non_finite = true}), Kind::kOverflow);
  EXPECT_EQ(classify({.underflows = true, .is_non_finite = true}), Kind::kUnderflow);
  EXPECT_EQ(classify({.varies = true, .loses_increments = true}), Kind::kNondeterministic);
  EXPECT_EQ(classify({}), Kind::kRounding);
}

TEST(Severity, RisesAtTwoPercentAndAtAQuarter) {
  for (const auto& [error, severity] :
       {std::pair(0.019, "low"), {0.02, "medium"}, {0.24, "medium"}, {0.25, "high"}})
    EXPECT_STREQ(severity_of(error), severity);
}

TEST(Advice, ExistsForEveryKindAndAnyOperator) {
  for (std::size_t kind = 0; kind < kKindNames.size(); ++kind)
    EXPECT_TRUE(advice_for(static_cast<Kind>(kind), "my.kernel", "float32").ends_with('.'));
}

TEST(Suspect, IsNearAnOverflowOrHalfwayToAJump) {
  EXPECT_FALSE(Measurement{.overflow = 0.12}.is_suspect());
  EXPECT_TRUE(Measurement{.overflow = 0.13}.is_suspect());
  EXPECT_FALSE((Measurement{.error = 0.01, .amplification = 3.9}.is_suspect()));
  EXPECT_TRUE((Measurement{.error = 0.01, .amplification = 4.1}.is_suspect()));
}

}  // namespace
}  // namespace freebench::rules::test
