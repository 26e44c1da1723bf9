#include "compare/measures.h"

#include <ATen/Parallel.h>

#include <cmath>

#include "compare/precision.h"
#include "compare/statistics.h"
#include "tests/support/testing.h"

namespace freebench::compare {
namespace {

using test::kInf;
using test::kNan;
using test::values;

Measures measure_all(const at::Tensor& actual, const at::Tensor& reference, Route route) {
  return *measure(actual, reference, {.ratio_floor = 1e-3, .scaled_error = true}, nullptr, route);
}

/// The three measures by their definitions, one element at a time.
struct Oracle {
  Oracle(const at::Tensor& actual, const at::Tensor& reference, double floor) {
    const at::Tensor as = actual.to(at::kDouble).contiguous();
    const at::Tensor rs = reference.to(at::kDouble).contiguous();
    const std::span a_values(as.const_data_ptr<double>(), as.numel());
    const std::span r_values(rs.const_data_ptr<double>(), rs.numel());
    for (std::size_t i = 0; i < a_values.size(); ++i) {
      const double a = a_values[i];
      const double r = r_values[i];
      const double x = std::fmax(std::fabs(a), floor);
      const double y = std::fmax(std::fabs(r), floor);
      ratio = std::fmax(ratio, std::fmax(x / y, y / x));
      flipped = flipped || a * r < -floor * floor;
      const double scaled = std::fabs(a) < 1 ? a - r : (a - r) / std::fabs(a);
      worst = std::fmax(worst, std::fabs(scaled));
      mean += scaled / static_cast<double>(a_values.size());
      error = std::hypot(error, a - r);
      norm = std::hypot(norm, r);
    }
  }
  double ratio = 1, worst = 0, mean = 0, error = 0, norm = 0;
  bool flipped = false;
};

class Pairs : public testing::TestWithParam<Route> {
 protected:
  static void expect_agreement(const at::Tensor& actual, const at::Tensor& reference) {
    SCOPED_TRACE(c10::str(actual.scalar_type(), " against ", reference.scalar_type(), actual.sizes(),
                          actual.strides()));
    const Oracle oracle(actual, reference, 1e-3);
    const Ratio got = measure_all(actual, reference, GetParam()).ratio;
    EXPECT_NEAR(got.excess, oracle.ratio - 1, 1e-6 * oracle.ratio);
    EXPECT_EQ(got.sign_flipped, oracle.flipped);
    const ScaledError scaled = measure_all(actual, reference, GetParam()).scaled_error;
    EXPECT_NEAR(scaled.worst, oracle.worst, 1e-12);
    EXPECT_NEAR(scaled.mean, oracle.mean, 1e-12);
    // Without a float64 on either side, each block is summed in float32.
    const double precision = actual.itemsize() == 8 || reference.itemsize() == 8 ? 1e-10 : 1e-6;
    const Distance apart = distance(actual, reference, GetParam());
    EXPECT_NEAR(apart.error, oracle.error, precision * oracle.error);
    EXPECT_NEAR(apart.reference, oracle.norm, precision * oracle.norm);
  }
};

TEST_P(Pairs, AgreeWithTheDefinitionsForEveryPairOfDtypesAndEveryTail) {
  at::manual_seed(2);
  for (const at::ScalarType first : test::kFloatingDtypes) {
    for (const at::ScalarType second : test::kFloatingDtypes) {
      for (const std::int64_t size : {0, 1, 7, 32, 33, 511, 512, 1500}) {
        const at::Tensor x = at::randn({size}, at::kDouble) * 3;
        expect_agreement(x.to(first), (x + (0.01 * at::randn_like(x))).to(second));
      }
    }
  }
}

TEST_P(Pairs, AgreeWithTheDefinitionsForAnyStrides) {
  at::manual_seed(3);
  const at::Tensor x = at::randn({37, 50, 41});  // more than one chunk
  const at::Tensor y = x + (0.01 * at::randn_like(x));
  expect_agreement(x.permute({2, 0, 1}), y.permute({2, 0, 1}));
  expect_agreement(x.permute({2, 0, 1}), y.permute({2, 0, 1}).contiguous().to(at::kDouble));
  expect_agreement(x.to(at::kHalf).slice(2, 1, 40, 3), y.slice(2, 1, 40, 3));
  expect_agreement(x.slice(1, 3, 47), y.slice(1, 3, 47).contiguous());
  expect_agreement(x.select(1, 0).unsqueeze(1).expand({37, 50, 41}), y);
  expect_agreement(x[0].unfold(1, 5, 2), y[0].unfold(1, 5, 2));
  expect_agreement(x[1][2][3], y[1][2][3]);
}

// msprobe's fault 3: only its last chunk counts.
TEST_P(Pairs, SeeOneBadElementWhereverItIs) {
  const at::Tensor reference = at::ones({8 << 20}, at::kHalf);
  for (const std::int64_t index : {0, (3 << 20) + 17, (8 << 20) - 1}) {
    const at::Tensor actual = reference.clone();
    actual[index] = 3;
    EXPECT_EQ(measure_all(actual, reference, GetParam()).ratio.excess, 2);
  }
}

// msprobe's fault 4: a NaN agrees with every number.
TEST_P(Pairs, TakeANonFiniteValueToAgreeOnlyWithItself) {
  for (const at::ScalarType dtype : test::kFloatingDtypes) {
    for (const auto& [a, r] :
         {std::pair{kNan, 1.0}, {1.0, kNan}, {kInf, 1.0}, {1.0, -kInf}, {kInf, -kInf}, {kInf, kNan}}) {
      EXPECT_EQ(measure_all(values({2, a}, dtype), values({2, r}, dtype), GetParam()).ratio.excess, kInf)
          << a << ' ' << r;
      EXPECT_EQ(measure_all(values({2, a}, dtype), values({2, r}, dtype), GetParam()).scaled_error.worst,
                kInf)
          << a << ' ' << r;
    }
    EXPECT_EQ(measure_all(values({kNan, -kInf, 3}, dtype), values({kNan, -kInf, 2}, dtype), GetParam())
                  .ratio.excess,
              0.5);
  }
}

TEST_P(Pairs, CountNonFiniteAndFlushedPairsApartFromTheNorms) {
  const Distance got =
      distance(values({kNan, kInf, kInf, 1, kNan, -kInf, 0, 0, 0, 4}, at::kHalf),
               values({1, 7e4, 8e4, kInf, kNan, -kInf, 1e-9, 0, 3, 4}, at::kDouble), GetParam());
  const NonFinite& counts = got.non_finite;
  EXPECT_THAT((std::array{counts.nan, counts.infinite, counts.reference_only, counts.shared_nan,
                          counts.shared_infinite}),
              testing::ElementsAre(1, 2, 1, 1, 1));
  EXPECT_EQ(got.flushed, 1);
  EXPECT_EQ(got.subnormal, 1);
  EXPECT_EQ(got.largest, 8e4);
  EXPECT_DOUBLE_EQ(got.along, -9);
  EXPECT_DOUBLE_EQ(got.relative(), 3.0 / 5);
}

TEST_P(Pairs, KeepTheWorstBlockThatTheWholeNormHides) {
  const at::Tensor reference = at::ones({4096, kBlock});
  const at::Tensor actual = reference.clone();
  actual[1234] = 0;
  const Distance got = distance(actual, reference, GetParam());
  EXPECT_DOUBLE_EQ(got.relative(), 1.0 / 64);
  EXPECT_DOUBLE_EQ(got.worst_block, 1);
}

TEST_P(Pairs, LoseNothingWhereSquaresLeaveTheRangeOfFloat32) {
  at::manual_seed(5);
  for (const double scale : {1e-36, 1e-22, 1e-13, 1e19, 1e35}) {
    const at::Tensor x = at::randn({1100}) * scale;
    const at::Tensor y = x.to(at::kBFloat16);
    const Oracle oracle(y, x, 1e-3);
    EXPECT_NEAR(distance(y, x, GetParam()).error, oracle.error, 1e-6 * oracle.error) << scale;
    EXPECT_NEAR(distance(x, x, GetParam()).reference, oracle.norm, 1e-6 * oracle.norm) << scale;
  }
  EXPECT_NEAR(distance(values({1, 1e-30}), values({1, 3e-30}), GetParam()).error, 2e-30, 1e-36);
}

TEST_P(Pairs, SummariseEveryDtypeAsTorchDoesInFloat64) {
  at::manual_seed(6);
  for (const at::ScalarType dtype :
       {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kLong, at::kBool}) {
    for (const std::int64_t size : {1, 31, 64, 5000, 70001}) {
      const at::Tensor x = (at::randn({size, 2}) * 9 + 1).to(dtype).select(1, size % 2);
      const at::Tensor exact = x.to(at::kDouble);
      const Summary got = *summary(size % 2 == 0 ? x.contiguous() : x, nullptr, GetParam());
      EXPECT_EQ(got.max, exact.max().item<double>());
      EXPECT_EQ(got.min, exact.min().item<double>());
      EXPECT_NEAR(got.mean, exact.mean().item<double>(), 1e-12);
      EXPECT_NEAR(got.norm, exact.norm().item<double>(), 1e-12 * got.norm);
    }
  }
}

TEST_P(Pairs, SummariseTheFiniteValuesApartFromTheOthers) {
  const at::Tensor x = at::ones({100});
  x[3] = kInf;
  x[70] = -5;
  EXPECT_EQ(summary(x, nullptr, GetParam())->mean, kInf);
  x[99] = kNan;
  const Summary got = *summary(x, nullptr, GetParam());
  EXPECT_TRUE(std::isnan(got.max) && std::isnan(got.min) && std::isnan(got.norm));
  EXPECT_THAT((std::array{got.finite.max, got.finite.min, got.finite.sum}), testing::ElementsAre(1, -5, 92));
  EXPECT_THAT((std::array{got.finite.nans, got.finite.above, got.finite.below}),
              testing::ElementsAre(1, 1, 0));
}

TEST_P(Pairs, GetTheSameNoiseAsFromTorchsOperations) {
  at::manual_seed(7);
  for (const at::ScalarType dtype : test::kFloatingDtypes) {
    const at::Tensor wide =
        at::cat({at::randn({1400}) * at::logspace(-9, 2, 1400), values({0, kInf, -kInf, 1e-2})});
    const at::Tensor x = wide.to(dtype).view({2, -1}).t();
    for (const Noise noise : {Noise{.threshold = 1e-2, .added = 1e-4}, Noise{.threshold = 0x1p-14}}) {
      const auto [moved, measured] = with_noise(x, noise, nullptr, GetParam());
      const at::Tensor neighbour = x.nextafter(moved);
      const at::Tensor expected = (noise.added > 0 ? x + at::full({}, noise.added, dtype) : neighbour)
                                      .where(x.abs().gt(noise.threshold).logical_and(x.isfinite()), x);
      EXPECT_TRUE(moved.equal(expected)) << dtype << ' ' << noise.added;
      EXPECT_EQ(moved.equal(x), noise.added > 0 && expected.equal(x));
      const auto error = (moved.to(at::kDouble) - x.to(at::kDouble)).nan_to_num(0).norm().item<double>();
      EXPECT_NEAR(measured->distance.error, error, 1e-6 * error);
    }
  }
}

TEST_P(Pairs, RefuseOtherShapesAndDtypes) {
  EXPECT_THAT([] { measure_all(at::ones({2}), at::ones({3}), GetParam()); },
              test::refuses_with("[2]", "[3]"));
  EXPECT_THAT([] { distance(at::ones({2}), at::ones({2}, at::kLong), GetParam()); },
              test::refuses_with("Long"));
}

INSTANTIATE_TEST_SUITE_P(EveryRoute, Pairs, testing::ValuesIn(available_routes()),
                         [](const auto& route) { return name_of(route.param); });

TEST(Distance, DoesNotDependOnTheNumberOfThreads) {
  at::manual_seed(4);
  const at::Tensor x = at::randn({1 << 20});
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const double alone = distance(x.to(at::kBFloat16), x).error;
  at::set_num_threads(3);
  EXPECT_EQ(distance(x.to(at::kBFloat16), x).error, alone);
  at::set_num_threads(threads);
}

TEST(Precision, FollowsTheNumberFormats) {
  EXPECT_EQ(precision_of(at::kHalf).largest, 65504);
  EXPECT_EQ(precision_of(at::kHalf).smallest_normal, 0x1p-14);
  EXPECT_EQ(precision_of(at::kBFloat16).roundoff, 0x1p-8);
  EXPECT_EQ(precision_of(at::kFloat).largest, std::numeric_limits<float>::max());
  EXPECT_EQ(precision_of(at::kDouble).largest, std::numeric_limits<double>::max());
  EXPECT_EQ(find_precision(at::kFloat8_e5m2), nullptr);
}

}  // namespace
}  // namespace freebench::compare
