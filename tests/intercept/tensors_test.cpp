#include "intercept/tensors.h"

#include "tests/support/testing.h"

namespace freebench::intercept {
namespace {

TEST(CopyOf, KeepsValuesAndStridesAndSharesNoMemory) {
  const at::Tensor x = at::arange(48.0).view({6, 8});
  for (const at::Tensor& view :
       {x.t(), x.slice(1, 1, 8, 3), x[2].expand({3, 8}), x[1].unfold(0, 4, 2), x[0][1]}) {
    const at::Tensor copy = copy_of(view);
    EXPECT_TRUE(copy.equal(view));
    EXPECT_EQ(copy.strides(), view.strides());
    EXPECT_FALSE(copy.is_alias_of(view));
  }
}

TEST(Overwrite, ConvertsReachesExpandedTensorsAndKeepsTheVersion) {
  const at::Tensor target = at::zeros({2}, at::kHalf).expand({3, 2});
  const auto version = target._version();
  overwrite(target, test::values({1, 2}).repeat({3, 1}));
  EXPECT_TRUE(target[2].equal(test::values({1, 2}, at::kHalf)));
  EXPECT_EQ(target._version(), version);
}

}  // namespace
}  // namespace freebench::intercept
