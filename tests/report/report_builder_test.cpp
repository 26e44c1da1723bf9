#include "report/report_builder.h"

#include "tests/support/testing.h"

namespace freebench {
namespace {

using testing::HasSubstr;

class ReportBuilders : public testing::Test {
 protected:
  void flag(const Place& place, std::int64_t step, double error) {
    const Label label{.op = &op_, .ordinal = step, .step = step, .place = &place};
    const Verdict verdict{
        .kind = Kind::kOverflow, .error = error, .dtype = "float16", .evidence = "Too big."};
    report_.flag(label, {&verdict, 1});
    report_.checked(label, {.error = error, .own_error = error, .dtype = "float16"});
  }

  std::string op_ = "aten.pow";
  ReportBuilder report_{{.warn = [](const std::string&) {},
                         .accepted_by = [](const Label&, Kind) { return std::string(); },
                         .package_of = [](const Place&) { return std::string(); }}};
};

TEST_F(ReportBuilders, KeepOneFindingPerSiteWithItsWorstCallAndFirstStep) {
  const Place mild{.file = "a.py", .line = 1};
  const Place grave{.file = "a.py", .line = 2};
  flag(mild, 0, 0.01);
  flag(grave, 3, 0.1);
  flag(grave, 4, 0.9);
  flag(grave, 5, 0.2);

  const Report report = report_.build(7);

  ASSERT_EQ(report.findings.size(), 2);
  const Finding& first = report.findings[0];
  EXPECT_EQ(std::tie(first.line, first.error, first.count, first.step, first.rank),
            std::tuple(2, 0.9, 3, 3, 7));
  EXPECT_EQ(first.api, "aten.pow.4.forward");
  EXPECT_EQ(first.severity, "high");
  EXPECT_THAT(first.advice, HasSubstr("float32 before squaring"));
  EXPECT_EQ(report.findings[1].severity, "low");
}

TEST_F(ReportBuilders, SummariseManyFindingsInAFewLines) {
  std::deque<Place> places;
  for (int i = 0; i < 300; ++i) {
    flag(places.emplace_back(Place{.file = "a.py", .line = i % 100, .module = std::to_string(i)}), 0, 1);
  }
  const std::string text = summary(report_.build(0));
  EXPECT_THAT(text, HasSubstr("a.py:0: overflow (high) in aten.pow.0.forward, module 0 and 2 others"));
  EXPECT_LT(std::ranges::count(text, '\n'), 24);
}

TEST_F(ReportBuilders, DoNotCallARunHealthyIfNothingWasChecked) {
  report_.skipped(Skip::kFiltered);
  EXPECT_THAT(summary(report_.build(0)),
              testing::AllOf(HasSubstr("nothing was checked"), HasSubstr("1 filtered")));
}

TEST_F(ReportBuilders, KeepQuantilesAndABoundedTimeline) {
  const Place place{.file = "a.py", .line = 1};
  for (int step = 0; step < 1000; ++step) flag(place, step, (step + 1) * 1e-6);
  const Report report = report_.build(0);
  EXPECT_NEAR(report.apis.at(0).median_error, 500e-6, 45e-6);
  EXPECT_NEAR(report.apis.at(0).p99_error, 990e-6, 90e-6);
  EXPECT_LE(report.timeline.size(), 65);
  EXPECT_EQ(report.timeline.front().checked, report.timeline.front().last_step + 1);
  EXPECT_DOUBLE_EQ(report.timeline.back().worst_error, 1e-3);
}

}  // namespace
}  // namespace freebench
