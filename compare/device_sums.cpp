#include "compare/device_sums.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include <vector>

#include "compare/chunks.h"
#include "compare/merge.h"

namespace freebench::compare {
namespace {

using Scalars = std::vector<at::Tensor>;

/// `measure(a, r)` gets each chunk with its non-finite pairs zeroed and returns scalars on the device;
/// `read(values)` turns them into sums once they are on the host.
template <class Sums, class Measure, class Read>
Sums reduce(const at::Tensor& actual, const at::Tensor& reference, Measure measure, Read read) {
  constexpr int kCounts = 5;
  Scalars rows;
  for_each_device_chunk(actual, reference, [&](const at::Tensor& a, const at::Tensor& r) {
    const auto count = [&](const at::Tensor& x, const at::Tensor& y) {
      return x.logical_and(y).sum(a.scalar_type());
    };
    const at::Tensor a_nan = a.isnan();
    const at::Tensor a_infinite = a.isinf();
    const at::Tensor a_finite = a.isfinite();
    const at::Tensor r_nan = r.isnan();
    const at::Tensor r_finite = r.isfinite();
    const at::Tensor both = a_finite.logical_and(r_finite);
    Scalars row{count(a_nan, r_nan.logical_not()), count(a_infinite, a.ne(r)),
                count(a_finite, r_finite.logical_not()), count(a_nan, r_nan), count(a_infinite, a.eq(r))};
    for (const at::Tensor& value : measure(a.where(both, 0), r.where(both, 0)))
      row.push_back(value.squeeze());
    rows.push_back(at::stack(row));
  });

  Sums sums;
  if (rows.empty()) return sums;
  const at::Tensor table = at::stack(rows).cpu().to(at::kDouble);
  for (std::int64_t i = 0; i < table.size(0); ++i) {
    const double* row = table.const_data_ptr<double>() + (i * table.size(1));
    const auto whole = [&](int column) { return static_cast<std::int64_t>(row[column]); };
    Sums chunk = read(row + kCounts);
    chunk.non_finite = {.nan = whole(0),
                        .infinite = whole(1),
                        .reference_only = whole(2),
                        .shared_nan = whole(3),
                        .shared_infinite = whole(4)};
    merge(sums, chunk);
  }
  return sums;
}

at::Tensor block_sums(const at::Tensor& flat) {
  return at::constant_pad_nd(flat, {0, (kBlock - (flat.numel() % kBlock)) % kBlock})
      .view({-1, kBlock})
      .sum(1);
}

}  // namespace

RatioSums device_ratio(const at::Tensor& actual, const at::Tensor& reference, double floor) {
  return reduce<RatioSums>(
      actual, reference,
      [&](const at::Tensor& a, const at::Tensor& r) {
        const at::Tensor x = a.abs().clamp_min(floor);
        const at::Tensor y = r.abs().clamp_min(floor);
        return Scalars{x.sub(y).abs().div(x.minimum(y)).max(), a.mul(r).min()};
      },
      [](const double* values) { return RatioSums{.excess = values[0], .least_product = values[1]}; });
}

ScaledErrorSums device_scaled_error(const at::Tensor& actual, const at::Tensor& reference) {
  return reduce<ScaledErrorSums>(
      actual, reference,
      [](const at::Tensor& a, const at::Tensor& r) {
        const at::Tensor error = a.sub(r).div(a.abs().clamp_min(1));
        return Scalars{error.abs().max(), error.sum()};
      },
      [](const double* values) { return ScaledErrorSums{.worst = values[0], .total = values[1]}; });
}

DistanceSums device_distance(const at::Tensor& actual, const at::Tensor& reference, double tiny) {
  return reduce<DistanceSums>(
      actual, reference,
      [&](const at::Tensor& a, const at::Tensor& r) {
        const at::Tensor error2 = block_sums(a.sub(r).square());
        const at::Tensor reference2 = block_sums(r.square());
        const at::Tensor worst = error2.argmax(0, /*keepdim=*/true);
        const at::Tensor small = r.ne(0).logical_and(r.abs().lt(tiny));
        return Scalars{error2.sum(),
                       reference2.sum(),
                       error2.gather(0, worst),
                       reference2.gather(0, worst),
                       a.sub(r).mul(r).sum(),
                       r.abs().max(),
                       small.sum(a.scalar_type()),
                       small.logical_and(a.eq(0)).sum(a.scalar_type())};
      },
      [](const double* values) {
        return DistanceSums{.error2 = values[0],
                            .reference2 = values[1],
                            .block_error2 = values[2],
                            .block_reference2 = values[3],
                            .along = values[4],
                            .largest = values[5],
                            .subnormal = values[6],
                            .flushed = values[7]};
      });
}

}  // namespace freebench::compare
