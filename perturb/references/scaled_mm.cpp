// Products of quantised matrices.
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "common/skip.h"
#include "intercept/references.h"
#include "perturb/references/grouped_mm.h"

namespace freebench::perturb {
namespace {

/// Two values of e2m1 lie in each byte along the last dimension, the first in the low bits.
at::Tensor unpacked(const at::Tensor& packed, at::TensorOptions options) {
  if (packed.scalar_type() != at::kFloat4_e2m1fn_x2) return packed.to(options);
  const at::Tensor sizes = at::tensor({0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}).to(options);
  const at::Tensor bytes = packed.view(at::kByte).to(at::kLong);
  const at::Tensor codes = at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, -1).flatten(-2);
  return sizes.take(codes.bitwise_and(7)).mul_(codes.lt(8).mul(2).sub(1));
}

std::int64_t blocks_of(std::int64_t size, std::int64_t block) { return (size + block - 1) / block; }

/// One operand, with its rows along the dimension that is summed over, times its scales.
class ScaledRows {
 public:
  ScaledRows(const at::Tensor& operand, const at::Tensor& scale)
      : values(unpacked(operand, scale.options())) {}

  /// `scales` has a row for each `rows` rows, and a column for each `columns` columns.
  void scale_blocks(const at::Tensor& scales, std::int64_t rows, std::int64_t columns) {
    const std::array needed{blocks_of(values.size(0), rows), blocks_of(values.size(1), columns)};
    if (scales.dim() != 2 || scales.size(0) < needed[0] || scales.size(1) < needed[1])
      throw Skipped{Skip::kNoKernel};
    values = values.mul(scales.repeat_interleave(rows, 0)
                            .repeat_interleave(columns, 1)
                            .slice(0, 0, values.size(0))
                            .slice(1, 0, values.size(1)));
  }

  /// With `is_swizzled`, they lie in tiles of 128 by 4, in the order that tensor cores read.
  void scale_short_blocks(const at::Tensor& scales, std::int64_t block, bool is_swizzled) {
    const std::int64_t down = blocks_of(values.size(0), 128);
    const std::int64_t across = blocks_of(values.size(1), 4 * block);
    if (scales.numel() !=
        (is_swizzled ? down * across * 512 : values.size(0) * blocks_of(values.size(1), block)))
      throw Skipped{Skip::kNoKernel};
    scale_blocks(
        is_swizzled
            ? scales.reshape({down, across, 32, 4, 4}).permute({0, 3, 2, 1, 4}).reshape({128 * down, -1})
            : scales.reshape({values.size(0), -1}),
        1, block);
  }

  /// For `_scaled_mm`, which tells its recipe by the scales' shape. They are turned as the operand was.
  void scale_by_shape(const at::Tensor& scales, bool is_turned) {
    const std::int64_t rows = values.size(0);
    const at::Tensor turned = is_turned ? scales.t() : scales;
    if (scales.numel() == 1 || turned.sizes() == at::IntArrayRef{rows, 1})
      return void(values = values.mul(turned.reshape({-1, 1})));
    for (const std::int64_t height : {1, 128}) {
      if (turned.sizes() == at::IntArrayRef{blocks_of(rows, height), blocks_of(values.size(1), 128)})
        return scale_blocks(turned, height, 128);
    }
    const bool is_of_32 = scales.numel() == blocks_of(rows, 128) * blocks_of(values.size(1), 128) * 512;
    scale_short_blocks(scales, is_of_32 ? 32 : 16, /*is_swizzled=*/true);
  }

  /// For `_scaled_mm_v2`, with the numbers of torch's ScalingType and SwizzleType.
  void scale_by_recipe(const at::Tensor& scales, std::int64_t recipe, std::int64_t swizzle, bool is_turned) {
    enum : std::uint8_t { kTensor, kRow, k1x16, k1x32, k1x128, k128x128 };
    if (swizzle > 1 || recipe > k128x128) throw Skipped{Skip::kNoKernel};
    if (recipe == k1x16 || recipe == k1x32)
      return scale_short_blocks(scales, recipe == k1x16 ? 16 : 32, swizzle == 1);
    if (recipe == k1x128) return scale_blocks(scales, 1, 128);
    if (recipe == k128x128) return scale_blocks(scales.t(), 128, 128);
    scale_by_shape(scales, is_turned);
  }

  at::Tensor values;
};

at::Tensor with_bias(const at::Tensor& product, const ReferenceCall& call) {
  return call["bias"].isTensor() ? product.add(call["bias"].toTensor()) : product;
}

const bool kScaledMm = intercept::add_reference({"aten::_scaled_mm"}, [](const ReferenceCall& call) {
  ScaledRows left(call["self"].toTensor(), call["scale_a"].toTensor());
  ScaledRows right(call["mat2"].toTensor().t(), call["scale_a"].toTensor());
  left.scale_by_shape(call["scale_a"].toTensor(), /*is_turned=*/false);
  right.scale_by_shape(call["scale_b"].toTensor(), /*is_turned=*/true);
  const at::Tensor product = with_bias(left.values.mm(right.values.t()), call);
  if (!call["scale_result"].isTensor() || call.results.empty() || call.results[0].itemsize() > 1)
    return std::vector<c10::IValue>{product};
  if (!product.is_cpu()) throw Skipped{Skip::kNoKernel};  // backends differ in what they do with it
  return std::vector<c10::IValue>{product.div(call["scale_result"].toTensor())};
});

const bool kScaledMmV2 = intercept::add_reference({"aten::_scaled_mm_v2"}, [](const ReferenceCall& call) {
  if (const c10::IValue dims = call["contraction_dim"];
      dims.isList() && !dims.toListRef().empty() && dims.toIntVector() != std::vector<std::int64_t>{1, 0})
    throw Skipped{Skip::kNoKernel};
  const auto scaled = [&](const at::Tensor& operand, const std::string& side) {
    const std::vector<at::Tensor> scales = call["scale_" + side].toTensorVector();
    std::vector<std::int64_t> swizzles = call["swizzle_" + side].toIntVector();
    swizzles.resize(scales.size());
    ScaledRows rows(operand, scales.at(0));
    for (std::size_t i = 0; i < scales.size(); ++i)
      rows.scale_by_recipe(scales[i], call["recipe_" + side].toIntVector().at(i), swizzles[i], side == "b");
    return rows.values;
  };
  return std::vector<c10::IValue>{
      with_bias(scaled(call["self"].toTensor(), "a").mm(scaled(call["mat2"].toTensor().t(), "b").t()), call)};
});

/// With one scale for each row of each group.
const bool kScaledGroupedMm = intercept::add_reference(
    {"aten::_scaled_grouped_mm", "aten::_scaled_grouped_mm_v2"}, [](const ReferenceCall& call) {
      const at::Tensor a = call["self"].toTensor();
      const at::Tensor b = call["mat2"].toTensor();
      const auto ends = call["offs"].toOptional<at::Tensor>();
      const bool share_groups = a.dim() == 2 && b.dim() == 2;  // each has its own part of the sum
      const auto scales_of = [&](const char* name, const at::Tensor& rows) {
        const at::Tensor scales =
            call[name].isTensor() ? call[name].toTensor() : call[name].toTensorVector().at(0);
        const std::int64_t groups = share_groups && ends ? ends->numel() : 1;
        if (scales.numel() != groups * rows.numel() / rows.size(-1) || scales.dim() != rows.dim() - 1 ||
            !rows.is_floating_point() || rows.itemsize() == 1)
          throw Skipped{Skip::kNoKernel};
        return (share_groups ? scales.reshape({groups, -1}) : scales).unsqueeze(-1);
      };
      const at::Tensor of_a = scales_of("scale_a", a);
      const at::Tensor of_b = scales_of("scale_b", b.mT()).mT();
      const at::Tensor rest = call.results.empty() ? at::Tensor() : call.results[0];
      return std::vector<c10::IValue>{with_bias(share_groups
                                                    ? grouped_mm(a, b, ends, rest).mul(of_a).mul(of_b)
                                                    : grouped_mm(a.mul(of_a), b.mul(of_b), ends, rest),
                                                call)};
    });

const bool kIntMm = intercept::add_reference({"aten::_int_mm"}, [](const ReferenceCall& call) {
  const at::Tensor a = call["self"].toTensor();
  const at::Tensor b = call["mat2"].toTensor();
  if (!a.is_floating_point() && !b.is_floating_point()) throw Skipped{Skip::kNotFloating};
  const at::TensorOptions options = (a.is_floating_point() ? a : b).options();
  return std::vector<c10::IValue>{a.to(options).mm(b.to(options))};
});

const bool kInt8Weights =
    intercept::add_reference({"aten::_weight_int8pack_mm"}, [](const ReferenceCall& call) {
      const at::Tensor input = call["self"].toTensor();
      return std::vector<c10::IValue>{
          input.mm(call["mat2"].toTensor().to(input.options()).t()).mul(call["scales"].toTensor())};
    });

}  // namespace
}  // namespace freebench::perturb
