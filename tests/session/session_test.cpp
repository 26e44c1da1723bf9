#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <nlohmann/json.hpp>
#include <numbers>

#include "tests/support/testing.h"

namespace freebench {
namespace {

using test::values;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

class Sessions : public test::InFolder {
 protected:
  at::Tensor large_ = values({1, 300}, at::kHalf);  // its square overflows
};

TEST_F(Sessions, NameTheScopeAndLineOfAFaultAndWriteThemWhenTheyEnd) {
  std::uint_least32_t line = 0;
  {
    const Session session(options("improve_precision"));
    const Scope outer("encoder");
    line = std::source_location::current().line() + 1;
    const Scope inner("norm");
    large_.sqrt();
    large_.pow(2);
  }
  const nlohmann::json report = nlohmann::json::parse(std::ifstream(folder() / "report.json"));
  EXPECT_EQ(report["format"], 1);
  ASSERT_EQ(report["findings"].size(), 1);
  const nlohmann::json& finding = report["findings"][0];
  EXPECT_EQ(finding["api"], "aten.pow.0.forward");
  EXPECT_EQ(finding["kind"], "overflow");
  EXPECT_EQ(finding["error"], "inf");
  EXPECT_EQ(finding["module"], "encoder.norm");
  EXPECT_EQ(finding["line"], line);
  EXPECT_THAT(finding["file"].get<std::string>(), testing::EndsWith("session_test.cpp"));
}

TEST_F(Sessions, CountEveryCallOnceByWhatBecameOfIt) {
  const Report report = test::watch(options("no_change"), [&] {
    const at::Tensor x = at::ones({2, 2});
    x.t().exp().to(at::kFloat);
    x.argmax().add(1);
    x.uniform_();
    EXPECT_ANY_THROW(x.mm(large_));
  });
  EXPECT_EQ(report.coverage.checked, 1);
  EXPECT_THAT(report.coverage.skipped, ElementsAre(Pair("factory", 1), Pair("not floating", 2),
                                                   Pair("raised", 1), Pair("random", 1), Pair("view", 2)));
  EXPECT_EQ(report.coverage.seen, 8);
}

TEST_F(Sessions, SeeNothingWhilePausedNestedOverOrFinished) {
  Session outer(options("no_change"));
  large_.neg();
  outer.pause();
  large_.neg();
  outer.resume();
  EXPECT_EQ(test::watch(options("no_change"), [&] { large_.neg(); }).coverage.seen, 1);
  large_.neg();
  outer.finish();
  large_.neg();
  EXPECT_EQ(outer.report().coverage.seen, 2);
}

TEST_F(Sessions, TurnTheirOwnFailuresIntoCountsAndOneWarning) {
  register_layer("broken", [](const at::Tensor&) -> at::Tensor { throw std::runtime_error("no luck"); });
  at::Tensor result;
  const Report report = test::watch(options("broken"), [&] { result = large_.neg().neg(); });
  EXPECT_TRUE(result.equal(large_));
  EXPECT_THAT(report.coverage.failed, ElementsAre(Pair("aten.neg: no luck", 2)));
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("no luck")));
}

void drop_last(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) { stack->pop_back(); }

TEST_F(Sessions, LetACallWithTooDeepArgumentsRunAndSayWhy) {
  torch::Library library(torch::Library::FRAGMENT, "freebench_test", std::nullopt, __FILE__, __LINE__);
  library.def("deep(Tensor x, Any extra) -> Tensor", torch::CppFunction::makeFromBoxedFunction<&drop_last>());
  c10::IValue extra = 1;
  for (int i = 0; i < 401; ++i) extra = c10::ivalue::Tuple::create(extra);
  torch::jit::Stack stack{large_, extra};

  const Report report = test::watch(options("no_change"), [&] {
    c10::Dispatcher::singleton().findSchemaOrThrow("freebench_test::deep", "").callBoxed(stack);
  });

  EXPECT_EQ(stack.size(), 1);
  EXPECT_THAT(report.coverage.failed, ElementsAre(Pair(HasSubstr("nested more than 400 deep"), 1)));
}

TEST_F(Sessions, FixAnOverflowInsideAnOperator) {
  Options chosen = options("improve_precision");
  chosen.handler = "fix";
  const at::Tensor big = values({200, 300, 400}, at::kHalf);
  ASSERT_TRUE(at::mse_loss(big, big * 0.25).isinf().item<bool>());
  at::Tensor loss;
  const Report report = test::watch(chosen, [&] { loss = at::mse_loss(big, big * 0.25); });
  EXPECT_EQ(loss.scalar_type(), at::kHalf);
  EXPECT_NEAR(loss.item<double>(), 54375, 32);
  EXPECT_THAT(report.warnings, IsEmpty());
}

TEST_F(Sessions, FindByDefaultAndRescueByPlan) {
  const auto normalised = [&](const char* module) {
    const Scope scope(module);
    return large_.mul(large_.pow(2).mean().rsqrt());
  };
  at::Tensor inside;
  at::Tensor outside;
  const Report found = test::watch(options("shadow"), [&] { inside = normalised("norm"); });
  ASSERT_EQ(found.findings.size(), 1);

  Options chosen = options("shadow");
  chosen.plan = folder() / "plan.yaml";
  save_plan({.modules = {{.name = found.findings[0].module}}}, chosen.plan);
  test::watch(chosen, [&] {
    inside = normalised("norm");
    outside = normalised("other");
  });
  EXPECT_EQ(inside.scalar_type(), at::kHalf);
  EXPECT_NEAR(inside[1].item<double>(), std::numbers::sqrt2, 1e-3);
  EXPECT_EQ(outside[1].item<double>(), 0);
}

TEST_F(Sessions, RefuseAnOutThatCannotBeWritten) {
  const Options chosen{.out = write("file", "") / "out"};
  EXPECT_THAT([&] { const Session session(chosen); },
              test::refuses_with("out", chosen.out, "another folder"));
}

}  // namespace
}  // namespace freebench
