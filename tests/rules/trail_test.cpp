#include "rules/diagnosis.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

int line_of(const KernelRef& kernel) { return kernel->label.place->line; }

TEST(Trail, BlamesTheFormulaInWhichTermsCancel) {
  Program program;
  const ErrorState a = program.call(1, {}, off_by(kRounding, 4096, 1000));
  const ErrorState b = program.call(2, {}, off_by(kRounding, 4096, 1000));
  const ErrorState difference = program.call(3, {Family::kAdds}, off_by(1400 * kRounding, 4096), {a, b});
  const Cause cause = culprit_of(program.call(4, {}, off_by(1400 * kRounding, 4096), {difference}));
  EXPECT_EQ(std::pair(cause.kind, line_of(cause.origin)), std::pair(Kind::kCancellation, 3));
}

TEST(Trail, BlamesTheRoundingThatALaterCallMagnifies) {
  Program program;
  const ErrorState angles = program.call(1, {}, off_by(kRounding, 4096, 1000));
  const Cause cause = culprit_of(program.call(2, {}, off_by(0.2, 4096), {angles}));
  EXPECT_EQ(std::tuple(cause.kind, line_of(cause.origin), line_of(cause.amplified_at)),
            std::tuple(Kind::kRounding, 1, 2));
}

TEST(Trail, LooksPastAnErrorThatBothTermsShare) {
  Program program;
  const ErrorState shared = program.call(1, {}, off_by(20 * kRounding, 4096, 1000));
  const Distance with_own = off_by(std::hypot(20, 1) * kRounding, 4096, 1000);
  const ErrorState a = program.call(2, {}, with_own, {shared});
  const ErrorState b = program.call(2, {}, with_own, {shared});
  const ErrorState difference = program.call(3, {Family::kAdds}, off_by(1400 * kRounding, 4096), {a, b});
  EXPECT_EQ(line_of(Trail(std::array{Source{difference.trail}}).sites().front().kernel), 2);
}

TEST(Trail, HasSharesThatAddUpToOneHoweverLongItIs) {
  Program program;
  ErrorState state = program.call(0, {}, off_by(kRounding));
  for (int i = 1; i < 100'000; ++i)
    state = program.call(i % 50, {}, off_by(std::sqrt(i + 1) * kRounding), {state});
  double sum = 0;
  for (const SiteShare& site : Trail(std::array{Source{state.trail}}).sites()) {
    EXPECT_NEAR(site.share, 1.0 / 50, 0.005);
    sum += site.share;
  }
  EXPECT_NEAR(sum, 1, 1e-9);
}

TEST(Routing, CountsOnlyWithinAModuleAndWhereItMovesTheSums) {
  Program program;
  program.call(1, {}, off_by(kRounding));
  EXPECT_FALSE(diagnose_routing(propagate_decision(program.kernel, {}, 0.05)));
  program.places[1].is_in_module = true;
  EXPECT_TRUE(diagnose_routing(propagate_decision(program.kernel, {}, 0.05)));
  EXPECT_FALSE(diagnose_routing(propagate_decision(program.kernel, {}, 0.001)));
}

}  // namespace
}  // namespace freebench::rules::test
