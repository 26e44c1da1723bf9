#include <torch/csrc/autograd/custom_function.h>

#include <sstream>

#include "tests/support/testing.h"

namespace freebench {
namespace {

using test::values;
using Gradients = test::InFolder;

struct Overflowing : torch::autograd::Function<Overflowing> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x.clone();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0].mul(1e5)};
  }
};

TEST_F(Gradients, AreCheckedByVjpAndWithinCustomFunctionsWithNoPython) {
  Options chosen = options("improve_precision");
  chosen.stage = "backward";
  const at::Tensor x = values({0x1p-9}, at::kHalf).requires_grad_();
  const Report report = test::watch(chosen, [&] {
    at::Tensor steep;
    at::Tensor custom;
    {
      const Scope scope("steep");
      steep = x.reciprocal();
    }
    {
      const Scope scope("custom");
      custom = Overflowing::apply(x);
    }
    steep.backward();
    custom.backward();
  });
  ASSERT_EQ(report.findings.size(), 2);
  EXPECT_EQ(report.findings[0].api + ' ' + report.findings[0].module, "aten.reciprocal.0.backward steep");
  EXPECT_EQ(report.findings[1].module, "custom");
}

TEST_F(Gradients, AreMonitoredAndComparedWithNoPython) {
  const GradientMonitor first({.level = "L2", .bounds = {0}, .out = folder() / "first"});
  const GradientMonitor second({.out = folder() / "second"});
  EXPECT_THAT(first.record({{"w", values({3, -4, 0, 0})}, {"unused", {}}}, 0), testing::IsEmpty());
  EXPECT_THAT(second.record({{"w", values({1, 1, 0, 0})}, {"odd", at::ones({1}, at::kComplexFloat)}}, 0),
              testing::ElementsAre(testing::HasSubstr("odd (complex)")));

  std::ostringstream table;
  table << std::ifstream(folder() / "first/rank0/grad_summary_0.csv").rdbuf();
  EXPECT_THAT(table.str(), testing::EndsWith("\r\nw,0.75,0.25,0.5,3.0,-4.0,5.0,[4]\r\n"));
  const Similarities got = compare_gradients(folder() / "first", folder() / "second", folder()).at(0);
  EXPECT_THAT(got.overall, testing::ElementsAre(0.75));
  EXPECT_EQ(got.first_suspect_step, 0);
}

}  // namespace
}  // namespace freebench
