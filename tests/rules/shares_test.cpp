#include "rules/shares.h"

#include "rules/diagnosis.h"
#include "rules/runs.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

bool is_finding(double error, double top_share, double of_branches = 0) {
  const Subject subject;
  const std::vector<SiteShare> sites{{subject.kernel, top_share}, {subject.kernel, 0, of_branches}};
  return diagnose_shares(sites, error, /*tolerance=*/0.01, kFloat16).has_value();
}

TEST(Shares, MakeAFindingOfOneSiteWithMostOfAnErrorBeyondTheTolerance) {
  EXPECT_TRUE(is_finding(0.011, 0.51));
  EXPECT_FALSE(is_finding(0.011, 0.49));
  EXPECT_FALSE(is_finding(0.009, 0.99));
}

TEST(Shares, MakeAFindingOfErrorThatCreepsFarOffUnlessItComesFromBranches) {
  EXPECT_TRUE(is_finding(0.11, 0.01));
  EXPECT_FALSE(is_finding(0.09, 0.01));
  EXPECT_FALSE(is_finding(0.3, 0.01, /*of_branches=*/0.7));
}

TEST(Shares, ThatUndoEachOtherBlameNoSite) {
  EXPECT_FALSE(is_most(0.9, std::vector<SiteShare>{{.share = 0.9}, {.share = 0.8}, {.share = -0.7}}));
  EXPECT_TRUE(is_most(0.9, std::vector<SiteShare>{{.share = 0.9}, {.share = 0.2}, {.share = -0.1}}));
}

bool counts_in_gradient(double own_error, double norm) {
  Subject subject;
  ErrorState small = subject.tainted(own_error);
  small.norm = norm;
  small.absolute = own_error * norm;
  subject.pending.reach_gradients(
      std::array{std::make_shared<const ErrorState>(small), std::make_shared<const ErrorState>(rounded())});
  return subject.pending.has_finding();
}

TEST(Gradient, MattersIfItIsFarOffOrMovesTheWhole) {
  EXPECT_TRUE(counts_in_gradient(0.11, 1e-3));
  EXPECT_FALSE(counts_in_gradient(0.09, 1e-3));
  EXPECT_TRUE(counts_in_gradient(0.09, 0.1));
}

TEST(Gradient, ThatIsNextToNothingIsFarOffOnlyIfItUnderflows) {
  Distance gradient = off_by(0.2, 1, 1e-4);
  EXPECT_FALSE(is_far_off(gradient, /*typical=*/1, kFloat16));
  gradient.subnormal = 1;
  EXPECT_TRUE(is_far_off(gradient, /*typical=*/1, kFloat16));
}

TEST(Routing, CountsFromOneFlipInTwoHundredWithinAModule) {
  Subject subject;
  EXPECT_FALSE(diagnose_routing(propagate_decision(subject.kernel, {}, 0.006)));
  subject.place.is_in_module = true;
  EXPECT_TRUE(diagnose_routing(propagate_decision(subject.kernel, {}, 0.006)));
  EXPECT_FALSE(diagnose_routing(propagate_decision(subject.kernel, {}, 0.004)));
}

}  // namespace
}  // namespace freebench::rules::test
