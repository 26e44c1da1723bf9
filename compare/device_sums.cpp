#include "compare/device_sums.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <vector>

#include "compare/chunks.h"
#include "compare/merge.h"

namespace freebench::compare {
namespace {

using Scalars = std::vector<at::Tensor>;

/// `row_of(a, r)` gives the scalars of one chunk.
at::Tensor table_of(const at::Tensor& actual, const at::Tensor& reference, const auto& row_of) {
  Scalars all;
  for_each_device_chunk(actual, reference, [&](const at::Tensor& a, const at::Tensor& r) {
    for (const at::Tensor& value : row_of(a, r)) all.push_back(value.squeeze().to(a.scalar_type()));
  });
  return all.empty() ? actual.new_empty({0}, at::kFloat) : at::stack(all);
}

/// `read(next)` makes the sums of one chunk of the numbers that `next()` gives.
template <class Sums>
Sums sum_rows(std::span<const double> table, const auto& read) {
  Sums sums;
  for (auto number = table.begin(); number != table.end();) merge(sums, read([&] { return *number++; }));
  return sums;
}

std::int64_t whole(double count) { return static_cast<std::int64_t>(count); }

at::Tensor block_sums(const at::Tensor& flat) {
  return at::constant_pad_nd(flat, {0, (kBlock - (flat.numel() % kBlock)) % kBlock})
      .view({-1, kBlock})
      .sum(1);
}

/// In the order of PairSums, up to its counts.
Scalars finite_sums(const at::Tensor& a, const at::Tensor& r, const at::Tensor& largest,
                    const PairWanted& wanted) {
  const at::Tensor difference = a.sub(r);
  const at::Tensor size = r.abs();
  const at::Tensor error2 = block_sums(difference.square());
  const at::Tensor reference2 = block_sums(r.square());
  const at::Tensor worst = error2.argmax(0, /*keepdim=*/true);
  const at::Tensor small = size.gt(0).logical_and_(size.lt(wanted.tiny));
  const at::Tensor zero = a.new_zeros({});
  Scalars row{error2.sum(),
              reference2.sum(),
              error2.gather(0, worst),
              reference2.gather(0, worst),
              difference.dot(r),
              largest,
              small.sum(),
              small.logical_and(a.eq(0)).sum()};
  if (wanted.ratio_floor > 0) {
    const at::Tensor x = a.abs().clamp_min(wanted.ratio_floor);
    const at::Tensor y = size.clamp_min(wanted.ratio_floor);
    row.insert(row.end(), {x.sub(y).abs().div(x.minimum(y)).max(), a.mul(r).min()});
  } else {
    row.insert(row.end(), {zero, zero});
  }
  const at::Tensor scaled = wanted.scaled_error ? difference.div(a.abs().clamp_min(1)) : zero;
  row.insert(row.end(), {scaled.abs().max(), scaled.sum()});
  return row;
}

}  // namespace

at::Tensor pair_table(const at::Tensor& actual, const at::Tensor& reference, const PairWanted& wanted) {
  return table_of(actual, reference, [&](const at::Tensor& a, const at::Tensor& r) {
    const auto count = [](const at::Tensor& x, const at::Tensor& y) { return x.logical_and(y).sum(); };
    const at::Tensor a_nan = a.isnan();
    const at::Tensor a_infinite = a.isinf();
    const at::Tensor a_finite = a.isfinite();
    const at::Tensor r_nan = r.isnan();
    const at::Tensor r_finite = r.isfinite();
    const at::Tensor other = a_finite.logical_and(r_finite).logical_not_();
    Scalars row = finite_sums(a.masked_fill(other, 0), r.masked_fill(other, 0),
                              r.nan_to_num(0, 0, 0).abs_().max(), wanted);
    row.insert(row.end(),
               {count(a_nan, r_nan.logical_not()), count(a_infinite, a.ne(r)),
                count(a_finite, r_finite.logical_not()), count(a_nan, r_nan), count(a_infinite, a.eq(r))});
    return row;
  });
}

PairSums pair_sums(std::span<const double> table) {
  return sum_rows<PairSums>(table, [](const auto& next) {
    PairSums sums;
    for (double* number : {&sums.error2, &sums.reference2, &sums.block_error2, &sums.block_reference2,
                           &sums.along, &sums.largest, &sums.subnormal, &sums.flushed, &sums.excess,
                           &sums.least_product, &sums.worst_scaled, &sums.total_scaled})
      *number = next();
    NonFinite& counts = sums.non_finite;
    for (std::int64_t* count :
         {&counts.nan, &counts.infinite, &counts.reference_only, &counts.shared_nan, &counts.shared_infinite})
      *count = whole(next());
    return sums;
  });
}

at::Tensor moments_table(const at::Tensor& tensor) {
  return table_of(tensor, tensor, [](const at::Tensor& x, const at::Tensor& /*same*/) {
    const at::Tensor other = x.isfinite().logical_not_();
    const at::Tensor finite = x.masked_fill(other, 0);
    return Scalars{x.masked_fill(other, -HUGE_VAL).max(),
                   x.masked_fill(other, HUGE_VAL).min(),
                   finite.sum(),
                   finite.dot(finite),
                   x.isnan().sum(),
                   x.isposinf().sum(),
                   x.isneginf().sum()};
  });
}

Moments moments_of(std::span<const double> table) {
  return sum_rows<Moments>(table, [](const auto& next) {
    return Moments{.max = next(),
                   .min = next(),
                   .sum = next(),
                   .squares = next(),
                   .nans = whole(next()),
                   .above = whole(next()),
                   .below = whole(next())};
  });
}

at::Tensor with_noise_on_device(const at::Tensor& tensor, Noise noise) {
  const at::Tensor moves = tensor.abs().gt(noise.threshold).logical_and_(tensor.isfinite());
  if (noise.added != 0) return tensor.add(tensor.new_full({}, noise.added)).where(moves, tensor);
  const at::ScalarType wide_bits = tensor.element_size() == 4 ? at::kInt : at::kLong;
  const at::ScalarType bits = tensor.element_size() == 2 ? at::kShort : wide_bits;
  return tensor.resolve_neg().view(bits).bitwise_xor(moves).view(tensor.scalar_type());
}

}  // namespace freebench::compare
