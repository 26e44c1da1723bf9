#include "perturb/layers.h"

#include "tests/support/testing.h"

namespace freebench::perturb {
namespace {

using test::kInf;
using test::values;

std::vector<at::Tensor> perturbed(const std::string& layer, std::vector<at::Tensor> inputs) {
  Rerun rerun{.inputs = std::move(inputs)};
  return find_layer(layer).layer->perturb(rerun) ? rerun.inputs : std::vector<at::Tensor>{};
}

TEST(AddNoise, MovesOnlyValuesAboveItsRoot) {
  const at::Tensor got = perturbed("add_noise", {values({1e-9, 0.25, -0.25}, at::kDouble)}).at(0);
  EXPECT_TRUE(got.equal(values({1e-9, 0.25 + 1e-16, -0.25 + 1e-16}, at::kDouble)));
}

TEST(BitNoise, FlipsTheLastBitOfFiniteNormalValues) {
  const at::Tensor got =
      perturbed("bit_noise", {values({1, 1 + 0x1p-10, 0, 0x1p-20, -kInf}, at::kHalf)}).at(0);
  EXPECT_TRUE(got.equal(values({1 + 0x1p-10, 1, 0, 0x1p-20, -kInf}, at::kHalf)));
}

TEST(Noise, TouchesTheFirstEligibleInputAlone) {
  for (const char* layer : {"add_noise", "bit_noise"}) {
    const std::vector<at::Tensor> inputs{values({}), values({1e-20}), values({1e-3}), values({1e-3})};
    const std::vector<at::Tensor> got = perturbed(layer, inputs);
    EXPECT_TRUE(got.at(1).is_same(inputs[1]));
    EXPECT_FALSE(got.at(2).equal(inputs[2]));
    EXPECT_TRUE(got.at(3).is_same(inputs[3]));
    EXPECT_THAT(perturbed(layer, {values({0, 0})}), testing::IsEmpty());
  }
}

TEST(ChangeValue, SwapsTheEnds) {
  EXPECT_TRUE(perturbed("change_value", {values({1, 2, 3})}).at(0).equal(values({3, 2, 1})));
  const at::Tensor cube = at::arange(8.0).view({2, 2, 2});
  EXPECT_TRUE(perturbed("change_value", {cube}).at(0).flatten().equal(values({6, 7, 2, 3, 4, 5, 0, 1})));
  EXPECT_THAT(perturbed("change_value", {values({1}), at::ones({1, 1, 3})}), testing::IsEmpty());
}

using Registry = test::InFolder;

TEST_F(Registry, RunsAUsersLayerWithoutLettingItTouchTheProgram) {
  register_layer("shake", [](const at::Tensor& copy) { return copy.add_(at::rand_like(copy)); });
  const at::Tensor x = at::ones({8});
  const at::Tensor state = at::globalContext().defaultGenerator(at::kCPU).get_state();
  Options chosen = options("shake");
  chosen.criterion = "ratio";

  const Report report = test::watch(chosen, [&] { x.exp(); });

  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_TRUE(x.equal(at::ones({8})));
  EXPECT_TRUE(state.equal(at::globalContext().defaultGenerator(at::kCPU).get_state()));
}

TEST_F(Registry, KeepsTheBuiltInNames) {
  EXPECT_THAT([] { register_layer("to_cpu", find_layer("no_change").layer); },
              test::refuses_with("to_cpu", "built in"));
}

}  // namespace
}  // namespace freebench::perturb
