#include "compare/quantize.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>

#include <limits>

#include "compare/chunks.h"
#include "compare/measures.h"

namespace freebench::compare {
namespace {

using Scale = Scaling::Scale;

at::Tensor binade_of(const at::Tensor& values) {
  constexpr std::int32_t kExponent = 0x7F800000;
  return values.view(at::kInt).bitwise_and(kExponent).view(at::kFloat);
}

/// `largest` has one magnitude for each block.
at::Tensor scales_for(const at::Tensor& largest, const Scaling& scaling) {
  constexpr double kLeast = kFloat32.smallest_normal;  // a block of zeros must not be divided by 0
  const double end = scaling.format->largest;
  if (scaling.scale == Scale::kExact) return largest.div(end).clamp_min_(kLeast);
  if (scaling.scale == Scale::kPowerOfTwo)
    return binade_of(largest).div_(std::exp2(std::floor(std::log2(end)))).clamp_min_(kLeast);
  const at::Tensor outer = largest.max().div(end * kE4M3.largest).clamp_min_(kLeast / kE4M3.smallest_normal);
  const at::Tensor inner = largest.div(end).div_(outer).clamp_min_(kE4M3.smallest_normal);
  round_to(inner, kE4M3);
  return inner.mul_(outer);
}

Distance with_zeros_counted(const at::Tensor& rounded, const at::Tensor& exact) {
  return measure(rounded, exact, {.tiny = kFloat32.largest})->distance;
}

double share_flushed(const Distance& distance) {
  return static_cast<double>(distance.flushed) /
         static_cast<double>(std::max<std::int64_t>(distance.count, 1));
}

}  // namespace

void round_to(const at::Tensor& values, const Precision& format, Route route) {
  TORCH_CHECK(values.scalar_type() == at::kFloat && values.is_non_overlapping_and_dense());
  const bool is_integer = format.grid == Precision::Grid::kInteger;
  const auto largest = static_cast<float>(format.largest);
  const Steps steps{
      .eps = is_integer ? 0 : static_cast<float>(2 * format.roundoff),
      .least_step = is_integer ? 1 : static_cast<float>(2 * format.roundoff * format.smallest_normal),
      .largest = largest,
      .beyond = format.is_quantized() ? largest : std::numeric_limits<float>::infinity()};
  if (const Kernels* kernels = kernels_for(values, route)) {
    auto* const data = values.data_ptr<float>();
    return at::parallel_for(0, values.numel(), 1 << 16, [&](std::int64_t first, std::int64_t last) {
      kernels->round(data + first, last - first, steps);
    });
  }
  const at::Tensor step = binade_of(values.nan_to_num()).mul_(steps.eps).clamp_min_(steps.least_step);
  values.div_(step).round_().mul_(step);
  values.masked_fill_(values.gt(largest), steps.beyond).masked_fill_(values.lt(-largest), -steps.beyond);
}

at::Tensor quantized(const at::Tensor& tensor, const Scaling& scaling) {
  if (scaling.format == nullptr || scaling.scale == Scale::kNone || tensor.numel() == 0) {
    at::Tensor copy = tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    if (scaling.format != nullptr) round_to(copy, *scaling.format);
    return copy;
  }
  at::Tensor matrix = tensor.to(at::kFloat).reshape({-1, tensor.dim() > 0 ? tensor.size(-1) : 1});
  const std::int64_t height = matrix.size(0);
  const std::int64_t width = matrix.size(1);
  const std::int64_t rows = scaling.rows > 0 ? std::min(scaling.rows, height) : height;
  const std::int64_t columns = scaling.columns > 0 ? std::min(scaling.columns, width) : width;
  if (height % rows != 0 || width % columns != 0)
    matrix = at::constant_pad_nd(
        matrix, {0, (columns - (width % columns)) % columns, 0, (rows - (height % rows)) % rows});
  const at::Tensor blocks = matrix.unflatten(1, {-1, columns}).unflatten(0, {-1, rows});
  const at::Tensor scales = scales_for(
      blocks.amax({1, 3}, /*keepdim=*/true).maximum(blocks.amin({1, 3}, /*keepdim=*/true).neg_()), scaling);
  const at::Tensor levels = blocks.div(scales);
  round_to(levels, *scaling.format);
  return levels.mul_(scales)
      .reshape(matrix.sizes())
      .slice(0, 0, height)
      .slice(1, 0, width)
      .reshape(tensor.sizes());
}

QuantizationStudy study(const Quantized& done, const Precision& format) {
  const at::Tensor values = done.before.to(at::kFloat).nan_to_num(0, 0, 0);
  const double half_step = format.grid == Precision::Grid::kInteger ? 0.5 : done.high * format.roundoff / 2;
  const double centre = (done.low + done.high) / 2;
  const at::Tensor size = values.sub(centre).abs_();
  QuantizationStudy found{
      .saturated = size.gt(done.high - centre + half_step).to(at::kFloat).mean().item<double>(),
      .overshoot = size.max().item<double>() / (done.high - centre)};
  const auto add = [&](std::string_view name, const Precision& of, const at::Tensor& rounded) {
    const Distance distance = with_zeros_counted(rounded, values);
    found.alternatives.push_back({name, &of, distance.of_whole().relative(), share_flushed(distance)});
  };
  if (done.scale.defined()) {
    const at::Tensor scale = done.scale.to(values.options());
    found.has_powers_of_two = scale.eq(binade_of(scale)).all().item<bool>();
    if (values.dim() == 2 && values.size(0) == values.size(1) && scale.numel() == values.size(0)) {
      const at::Tensor change = scale.div(scale.reshape({scale.size(-1), -1}));
      const at::Tensor levels = values.mul(change);
      round_to(levels, format);
      add("the same scales along the other axis", format, levels.div_(change));
    }
  }
  add("a scale that fits this tensor's largest value", format, quantized(values, {&format}));
  if (values.dim() > 1) {
    add("one scale for each row", format, quantized(values, {&format, Scale::kExact, 1, 0}));
    add("one scale for each column", format, quantized(values, {&format, Scale::kExact, 0, 1}));
  }
  add("one scale for each block of 32", format, quantized(values, {&format, Scale::kExact, 1, 32}));
  const bool has_few_binades = format.grid == Precision::Grid::kInteger || &format == &kE2M1;
  if (has_few_binades) add("float8_e4m3fn", kE4M3, quantized(values, {&kE4M3}));
  if (format.largest < kE5M2.largest) add("float8_e5m2", kE5M2, quantized(values, {&kE5M2}));
  return found;
}

double error_of_wrong_axis(const at::Tensor& levels, const at::Tensor& scale, const at::Tensor& restoring) {
  if (scale.numel() != restoring.numel() || !at::is_expandable_to(scale.sizes(), levels.sizes()) ||
      !at::is_expandable_to(restoring.sizes(), levels.sizes()) ||
      !restoring.flatten().allclose(scale.flatten(), kBFloat16.roundoff, 0))
    return 0;
  const at::Tensor values = levels.to(at::kFloat);
  // The levels may have been transposed since. Where a scale fits, each of its groups reaches the top one.
  const auto fits = [&](const at::Tensor& each) {
    at::Tensor tops = values.abs();
    for (std::int64_t dim = -values.dim(); dim < 0; ++dim) {
      if (dim < -each.dim() || each.size(dim) == 1) tops = tops.amax(dim, /*keepdim=*/true);
    }
    return tops.min().ge(tops.max().mul(1 - (4 * kBFloat16.roundoff))).item<bool>();
  };
  return fits(scale) && !fits(restoring) ? distance(values.mul(restoring), values.mul(scale)).relative() : 0;
}

Effect effect_of(const at::Tensor& change, const at::Tensor& adjoint) {
  const at::Tensor rows = adjoint.to(change.scalar_type()).mul(change).sum(-1).cpu().to(at::kDouble);
  return {.sum = rows.sum().item<double>(), .squares = rows.square().sum().item<double>()};
}

Lowered lower(const at::Tensor& tensor, const Scaling& scaling) {
  const at::Tensor rounded = quantized(tensor, scaling);
  const Distance distance = with_zeros_counted(rounded, tensor);
  return {.change = rounded.sub_(tensor), .largest = distance.largest, .underflow = share_flushed(distance)};
}

}  // namespace freebench::compare
