#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

TEST(Jump, IsEightTimesWhatRoundingExplains) {
  EXPECT_FALSE(Subject().gives(off_by(7.9 * kRounding)).cause);
  EXPECT_TRUE(Subject().gives(off_by(8.1 * kRounding)).cause);
}

TEST(Jump, FarBelowAnyToleranceIsNotDiagnosed) {
  EXPECT_FALSE(Subject({}, kFloat32).gives(off_by(3.1e-5)).cause);
  EXPECT_TRUE(Subject({}, kFloat32).gives(off_by(3.2e-5)).cause);
}

TEST(OrdinaryError, GrowsByAtMostAHalfInAKernel) {
  EXPECT_DOUBLE_EQ(Subject().gives(off_by(1.4e-3), {rounded(1e-3)}).ordinary, 1.4e-3);
  EXPECT_DOUBLE_EQ(Subject().gives(off_by(1.6e-3), {rounded(1e-3)}).ordinary, 1.5e-3);
}

TEST(Cause, IsForgottenOnceItsErrorHasHealed) {
  Subject subject;
  EXPECT_FALSE(subject.gives(off_by(1.9 * kRounding), {subject.tainted(0.1)}).cause);
  EXPECT_TRUE(subject.gives(off_by(2.1 * kRounding), {subject.tainted(0.1)}).cause);
}

TEST(Cause, IsAFindingOnlyIfWhatItReachesIsWellAboveOrdinary) {
  for (const auto& [error, is_finding] : {std::pair(0.029, false), {0.031, true}}) {
    Subject subject;
    ErrorState state = subject.tainted(error);
    state.ordinary = 0.01;
    subject.pending.reach(state, Reach::kLoss);
    subject.pending.flush();
    EXPECT_EQ(subject.verdicts.at(0).excuse.empty(), is_finding);
  }
}

TEST(Cause, IsJudgedInThePrecisionOfTheDataThatItTaints) {
  Subject subject({}, kFloat32);
  for (const auto& [count, precision] : {std::pair(511, &kFloat16), {512, &kFloat32}}) {
    const ErrorState data{.count = count, .precision = &kFloat32};
    EXPECT_EQ(subject.gives(off_by(0.1), {subject.tainted(0.1), data}).precision, precision);
  }
}

TEST(Blame, GoesToTheKernelIfItMakesMostOfTheErrorItself) {
  Subject subject;
  subject.own_error = 0.049;
  EXPECT_EQ(subject.gives(off_by(0.1), {rounded()}).cause->kind, Kind::kRounding);
  subject.own_error = 0.051;
  EXPECT_EQ(subject.gives(off_by(0.1), {rounded()}).cause->kind, Kind::kInaccurateKernel);
}

TEST(Blame, IsCancellationIfASumIsUnderHalfOfItsTerms) {
  Subject subject({Family::kAdds});
  EXPECT_EQ(subject.gives(off_by(0.1, 1 << 20, 0.49), {rounded()}).cause->kind, Kind::kCancellation);
  EXPECT_EQ(subject.gives(off_by(0.1, 1 << 20, 0.51), {rounded()}).cause->kind, Kind::kRounding);
}

TEST(Residual, IsANoteOnlyWhileNothingElseComesOfIt) {
  for (const bool is_used : {false, true}) {
    Subject difference({Family::kAdds});
    const ErrorState residual = difference.gives(off_by(0.1, 1 << 20, 0.01), {rounded()});
    residual.cause->is_measured = true;
    Subject next({is_used ? Family::kProducts : Family::kMagnitudes});
    difference.pending.reach(next.gives(off_by(0.1, 1, 0.01), {residual}), Reach::kRead);
    difference.pending.flush();
    EXPECT_EQ(difference.verdicts.at(0).excuse.empty(), is_used);
  }
}

/// Whether an error is a jump after steps in which the result was accurate and had these norms.
bool jumps_after(std::initializer_list<double> norms, double norm) {
  Subject subject;
  for (const double each : norms) subject.gives(off_by(kRounding, 1 << 20, each));
  return subject.gives(off_by(9 * kRounding, 1 << 20, norm)).cause != nullptr;
}

TEST(Exemption, AResultThatHasOnlyShrunk) {
  EXPECT_FALSE(jumps_after({1000, 1000}, 880));
  EXPECT_TRUE(jumps_after({1000, 1000}, 900));
}

TEST(Exemption, IsNotGivenForOneLargeStep) {
  EXPECT_TRUE(jumps_after({1000}, 1));
  EXPECT_TRUE(jumps_after({1, 1, 1000}, 1));
}

TEST(Exemption, NoiseThatStaysNoise) {
  ErrorState noise = rounded();
  noise.error = 10;
  noise.is_noise = true;
  EXPECT_TRUE(Subject().gives(off_by(0.51), {noise}).is_noise);
  EXPECT_FALSE(Subject().gives(off_by(0.49), {noise}).is_noise);
}

TEST(Exemption, ASumThatIsZeroInExactArithmetic) {
  const double digits = 0x1p21;  // half of those between float16 and float64
  EXPECT_TRUE(Subject({Family::kAdds}).gives(off_by(1.1 * digits)).is_noise);
  EXPECT_FALSE(Subject({Family::kAdds}).gives(off_by(0.9 * digits)).is_noise);
}

TEST(Exemption, TheTwinsOwnRounding) {
  EXPECT_TRUE(Subject({Family::kAdds}).gives(off_by(1, 64, 7 * 0x1p-53), {rounded()}).is_noise);
  EXPECT_FALSE(Subject({Family::kAdds}).gives(off_by(1, 64, 9 * 0x1p-53), {rounded()}).is_noise);
}

TEST(Exemption, OneSumThatIsSmallByChance) {
  EXPECT_TRUE(Subject({Family::kSums}).gives(off_by(7900 * kRounding, 1), {rounded()}).is_noise);
  EXPECT_FALSE(Subject({Family::kSums}).gives(off_by(8100 * kRounding, 1), {rounded()}).is_noise);
}

TEST(Exemption, ASumThatIsOnlyTheRoundingOfItsTerms) {
  Subject subject({Family::kSums});
  subject.operands = 1;
  EXPECT_TRUE(subject.gives(off_by(0.1, 1, 15 * kRounding)).is_noise);
  EXPECT_FALSE(subject.gives(off_by(0.1, 1, 17 * kRounding)).is_noise);
}

TEST(Exemption, AFewValuesThatWerePickedNearZero) {
  Subject subject;
  subject.view_error = 0.01;
  EXPECT_TRUE(subject.gives(off_by(0.079)).is_noise);
  EXPECT_FALSE(subject.gives(off_by(0.081)).is_noise);
}

TEST(Flips, AreNearTiesIfThereAreFewerThanEight) {
  EXPECT_TRUE(are_near_ties(7));
  EXPECT_FALSE(are_near_ties(8));
}

TEST(Flips, ThatAreRareStayADecisionWhenTheMaskIsCast) {
  Subject subject;
  subject.reads_floats = false;
  const auto mask = [&](double share) { return propagate_decision(subject.kernel, {}, share); };
  EXPECT_FALSE(subject.gives(off_by(0.1), {mask(0.9 * 0x1p-10)}).cause);
  EXPECT_TRUE(subject.gives(off_by(0.1), {mask(1.1 * 0x1p-10)}).cause);
}

TEST(Drift, NeedsEightIterationsAndOneAndAHalfTolerances) {
  Subject subject;
  const auto drifts = [&](int iterations, double tolerances) {
    ErrorState input = rounded(tolerances * 0x1p-8);
    input.loop = {.mark = subject.kernel, .iterations = iterations - 1, .first_error = kRounding};
    return subject.gives(off_by(input.error), {input}).cause != nullptr;
  };
  EXPECT_TRUE(drifts(8, 1.6));
  EXPECT_FALSE(drifts(7, 1.6));
  EXPECT_FALSE(drifts(8, 1.4));
}

TEST(Note, SaysWhichRuleExcusedIt) {
  Subject subject;
  subject.values.as_constant = true;
  subject.gives({.count = 4, .non_finite = {.shared_infinite = 1}});
  subject.gives(off_by(0.1));
  subject.pending.flush();
  EXPECT_EQ(subject.verdicts.at(0).excuse, "the program asked for them");
  EXPECT_EQ(subject.verdicts.at(1).excuse, "it reached nothing that the program keeps or reads");
}

}  // namespace
}  // namespace freebench::rules::test
