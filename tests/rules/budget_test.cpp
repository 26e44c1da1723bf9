#include "rules/budget.h"

#include <gtest/gtest.h>

#include <set>

namespace freebench {
namespace {

/// A program on a clock of its own: a plain step takes 1.
struct Simulation {
  Simulation(double share, int steps, double full_cost, bool has_suspects = false, double start_up = 0)
      : budget(share) {
    for (int step = 0; step < steps; ++step) {
      const Depth depth = budget.next(/*is_urgent=*/false, has_suspects);
      const double cost = std::array{0.0, 0.1, full_cost}.at(static_cast<std::size_t>(depth));
      budget.ended(depth, 1 + cost + (step == 0 ? start_up : 0), cost);
      added += cost / steps;
      if (depth != Depth::kNone) (depth == Depth::kFull ? full : partial).push_back(step);
    }
  }
  Budget budget;
  double added = 0;
  std::vector<int> full, partial;
};

TEST(Budget, IsSpentAndNotExceeded) {
  for (const double share : {0.01, 0.05, 0.5}) {
    for (const double cost : {1.0, 2.5, 30.0}) {
      for (const bool has_suspects : {false, true}) {
        const Simulation run(share, 50000, cost, has_suspects);
        EXPECT_NEAR(run.added, share, 0.07 * share) << cost;
        EXPECT_NEAR(run.budget.totals().spent, run.added, 1e-3 * share);
      }
    }
  }
}

TEST(Budget, OwesAtMostHalfACheckedStepOnceItKnowsTheirCost) {
  for (int steps = 150; steps < 600; steps += 7)
    EXPECT_LE(Simulation(0.05, steps, 3).added * steps, (0.05 * steps) + 1.5) << steps;
}

TEST(Budget, FallsInWithNoPeriodOfTheProgram) {
  const Simulation run(0.05, 20000, 2);  // on average, every 40th step
  for (const int period : {2, 4, 5, 10}) {
    std::set<int> phases;
    for (const int step : run.full) phases.insert(step % period);
    EXPECT_EQ(std::ssize(phases), period);
  }
}

TEST(Budget, ReturnsToSuspectsMoreOftenThanToTheRest) {
  EXPECT_TRUE(Simulation(0.05, 1000, 2.5).partial.empty());
  const Simulation run(0.05, 1000, 2.5, /*has_suspects=*/true);
  EXPECT_GT(run.partial.size(), 5 * run.full.size());
}

TEST(Budget, ScansEveryStepIfItCanPayForThatAndForSomeChecks) {
  for (const double scan : {0.03, 0.045, 0.5}) {
    Budget budget(0.05);
    constexpr int kSteps = 20000;
    double scanned = 0;
    double added = 0;
    for (int step = 0; step < kSteps; ++step) {
      const Depth depth = budget.next(/*is_urgent=*/false, /*has_suspects=*/false);
      const bool scans = depth != Depth::kNone || budget.wants_scan();
      const double cost = depth != Depth::kNone ? 3 : scans * scan;
      budget.ended(depth, 1 + cost, cost, scans);
      scanned += scans;
      added += cost;
    }
    EXPECT_NEAR(scanned / kSteps, scan < 0.04 ? 1 : 0.05, 0.02) << scan;
    EXPECT_NEAR(added / kSteps, 0.05, 0.004) << scan;
  }
}

TEST(Budget, ThatIsTinyDoesNotTryScanning) {
  for (const double share : {0.01, 0.02}) {
    Budget budget(share);
    budget.ended(Depth::kNone, 1, 0);
    EXPECT_EQ(budget.wants_scan(), share > 0.015);
  }
}

TEST(Budget, TakesTheProgramsStartUpForNeitherCostNorIncome) {
  EXPECT_EQ(Simulation(0.05, 500, 2.5, false, 1e4).full, Simulation(0.05, 500, 2.5).full);
}

}  // namespace
}  // namespace freebench
