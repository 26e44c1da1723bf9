#include "compare/value_table.h"

#include "tests/support/testing.h"

namespace freebench::compare {
namespace {

std::int64_t count_of(const at::Tensor& mask) { return mask.sum().item<std::int64_t>(); }

TEST(ValueTable, PairsValuesInAnyOrderAndSamplesThemWhenItIsFull) {
  at::manual_seed(1);
  const at::Tensor values = at::rand({200, 100}, at::kDouble) + 1;
  for (const std::size_t capacity : {1 << 16, 1 << 12}) {
    ValueTable table(capacity);
    for (const at::Tensor& row : values.unbind()) table.add(row, row.to(at::kHalf), 0);
    const ValueTable::Found near = table.look_up(values.t() * (1 + 1e-12));
    const ValueTable::Found far = table.look_up(values.t() * (1 + 1e-8));
    EXPECT_EQ(table.sampling() > 1, capacity < 40000);
    EXPECT_NEAR(count_of(near.present) * table.sampling(), 20000, 2000);
    EXPECT_EQ(count_of(near.absent), 0);
    EXPECT_GT(count_of(far.absent), 1000 * count_of(far.present));
  }
}

TEST(ValueTable, CountsOtherBitsWithinOneDtype) {
  const at::Tensor twin = test::values({0.1, 0.2, 0.3}, at::kDouble);
  ValueTable table;
  table.add(twin, twin.to(at::kHalf), 7);
  const ValueTable::Bits bits = table.compare_bits(twin, test::values({0.1, 0.201, 0.3}, at::kHalf));
  EXPECT_EQ(std::tuple(bits.paired, bits.differing, bits.call), std::tuple(3, 1, 7));
  EXPECT_EQ(table.compare_bits(twin, twin.to(at::kFloat)).paired, 0);
}

}  // namespace
}  // namespace freebench::compare
