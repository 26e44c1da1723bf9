#include "compare/extremes.h"

#include <cmath>

#include "tests/support/testing.h"

namespace freebench::compare {
namespace {

TEST(Extremes, AreTorchsOnEveryRouteAndAnyOneValueShows) {
  at::manual_seed(1);
  for (const Route route : available_routes()) {
    for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kFloat8_e5m2}) {
      for (const std::int64_t count : {1, 31, 129, 70001}) {
        for (const double odd : {0.0, -900.0, HUGE_VAL, -HUGE_VAL, std::nan(""), -std::nan("")}) {
          at::Tensor wide = at::randn({2 * count}, at::kDouble);
          wide[2 * at::randint(count, {}, at::kLong).item<std::int64_t>()].fill_(odd);
          const at::Tensor strided = wide.to(dtype).slice(0, 0, 2 * count, 2);
          wide = strided.to(at::kDouble);
          for (const at::Tensor& each : {strided, wide.to(dtype)}) {
            const Extremes found = extremes(each, route);
            ASSERT_EQ(found.has_nan, std::isnan(odd));
            if (found.has_nan) continue;
            EXPECT_EQ(found.above, std::max(wide.max().item<double>(), 0.0));
            EXPECT_EQ(found.below, std::max(-wide.min().item<double>(), 0.0));
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace freebench::compare
