#include "compare/quantize.h"

#include "tests/support/testing.h"

namespace freebench::compare {
namespace {

/// Every finite value of a dtype, every tie between two, and their neighbours in float32.
at::Tensor values_and_ties(at::ScalarType dtype) {
  const bool is_byte = c10::elementSize(dtype) == 1;
  const at::Tensor bits = is_byte ? at::arange(256).to(at::kByte) : at::arange(-32768, 32768).to(at::kShort);
  const at::Tensor all = bits.view(dtype).to(at::kDouble);
  const at::Tensor own = std::get<0>(all.masked_select(all.isfinite()).sort());
  const at::Tensor both = at::cat({own, (own.slice(0, 1) + own.slice(0, 0, -1)) / 2}).to(at::kFloat);
  return at::cat({both, both.nextafter(at::zeros({})), both.nextafter(2 * both)})
      .clamp(own[0].item(), own[-1].item());
}

TEST(RoundTo, IsTorchsCastAtEveryValueAndTie) {
  const std::map<at::ScalarType, const Precision*> formats{
      {at::kHalf, &kFloat16},     {at::kBFloat16, &kBFloat16},        {at::kFloat8_e4m3fn, &kE4M3},
      {at::kFloat8_e5m2, &kE5M2}, {at::kFloat8_e4m3fnuz, &kE4M3Fnuz}, {at::kFloat8_e5m2fnuz, &kE5M2Fnuz}};
  for (const auto& [dtype, format] : formats) {
    for (const Route route : available_routes()) {
      const at::Tensor given = values_and_ties(dtype);
      const at::Tensor ours = given.clone();
      round_to(ours, *format, route);
      EXPECT_TRUE(ours.equal(given.to(dtype).to(at::kFloat))) << format->name << ' ' << name_of(route);
    }
  }
}

TEST(RoundTo, SaturatesOnlyAQuantisedFormatAndKeepsNaN) {
  for (const Route route : available_routes()) {
    const auto rounded = [&](const Precision& format) {
      at::Tensor given = test::values({2.5, -3.5, 65520, -test::kInf, test::kNan});
      round_to(given, format, route);
      return given.nan_to_num(-1, 1e6, -1e6);
    };
    EXPECT_TRUE(rounded(kInt8).equal(test::values({2, -4, 127, -127, -1})));
    EXPECT_TRUE(rounded(kE4M3).equal(test::values({2.5, -3.5, 448, -448, -1})));
    EXPECT_TRUE(rounded(kFloat16).equal(test::values({2.5, -3.5, 1e6, -1e6, -1})));
  }
}

TEST(Quantized, GivesEachBlockItsOwnScale) {
  const at::Tensor row = test::values({7, 3.4, 700, 340, 0, 0, 0.07});
  EXPECT_TRUE(at::allclose(quantized(row, {&kInt4, Scaling::Scale::kExact, 1, 2}),
                           test::values({7, 3, 700, 300, 0, 0, 0.07})));
  EXPECT_TRUE(at::allclose(quantized(row, {&kInt4}), test::values({0, 0, 700, 300, 0, 0, 0})));
}

}  // namespace
}  // namespace freebench::compare
