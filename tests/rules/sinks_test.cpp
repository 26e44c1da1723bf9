#include "rules/sinks.h"

#include <random>

#include "rules/excuses.h"
#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

SinkError sink_off_by(double error, std::int64_t count = 4096) {
  return {.reach = Reach::kGradient,
          .error = error,
          .distance = error,
          .norm = 1,
          .count = count,
          .precision = &kFloat16};
}

Judgement judged(SinkError sink, const std::function<double()>& draw) {
  sink.add_draw(draw());
  while (needs_another_draw(sink)) sink.add_draw(draw());
  return judge(sink);
}

TEST(Sink, IsAtFaultOnlyBeyondBothTheToleranceAndTheFloor) {
  EXPECT_TRUE(judged(sink_off_by(0.1), [] { return 0.001; }).is_fault);
  EXPECT_STREQ(judged(sink_off_by(0.1), [] { return 0.06; }).excuse, kAtFloor);
  EXPECT_FALSE(judged(sink_off_by(0.002), [] { return 1e-9; }).is_fault);
  EXPECT_STREQ(judge(sink_off_by(0.1)).excuse, kNoReplay);
}

TEST(Sink, ThatIsOnlyLoggedIsAMinorFault) {
  SinkError sink = sink_off_by(0.5);
  EXPECT_FALSE(judged(sink, [] { return 0.001; }).is_minor);
  sink.is_logged = true;
  EXPECT_TRUE(judged(sink, [] { return 0.001; }).is_minor);
}

TEST(Sink, OfOneNumberIsSeldomAtFaultByChanceAndStillFoundWhenItIs) {
  std::seed_seq seed{1};
  std::mt19937 chance(seed);
  std::normal_distribution<double> normal(0, 0.01);
  const auto draw = [&] { return std::abs(normal(chance)); };
  int alarms = 0;
  int found = 0;
  for (int trial = 0; trial < 10'000; ++trial) {
    alarms += judged(sink_off_by(draw(), 1), draw).is_fault ? 1 : 0;
    found += judged(sink_off_by(0.2, 1), draw).is_fault ? 1 : 0;
  }
  EXPECT_LE(alarms, 5);
  EXPECT_GE(found, 9'900);
}

}  // namespace
}  // namespace freebench::rules::test
