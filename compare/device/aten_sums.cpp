#include "compare/device/aten_sums.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/eq.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/lt.h>
#include <ATen/ops/ne.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "compare/chunks.h"
#include "compare/device/traits.h"

namespace freebench::compare {
namespace {

/// The counts of flag_pairs().
enum Flag : std::uint8_t {
  kIsNan,
  kBothNan,
  kIsInfinite,
  kLeftOut,
  kSameInfinity,
  kIsSubnormal,
  kIsFlushed,
  kFlags
};

at::Tensor largest_of(const at::Tensor& values) { return at::linalg_vector_norm(values, HUGE_VAL, -1); }

/// Zeroes the pairs that are not finite. Returns each block's counts, and its largest finite reference.
std::pair<at::Tensor, at::Tensor> flag_pairs(const at::Tensor& both, double tiny) {
  const at::Tensor a = both[0];
  const at::Tensor r = both[1];
  const at::Tensor flags = both.new_empty({kFlags, a.size(0), kBlock}, at::kBool);
  at::Tensor nans = flags.narrow(0, kIsNan, 2);
  at::Tensor infinities = flags.narrow(0, kIsInfinite, 2);
  std::vector<at::Tensor> flag = flags.unbind();
  at::ne_out(nans, both, both);
  at::eq_out(infinities, both, HUGE_VAL).logical_or_(both.eq(-HUGE_VAL));
  at::eq_out(flag[kSameInfinity], a, r).logical_and_(flag[kIsInfinite]);
  const at::Tensor largest = largest_of(r.masked_fill_(flag[kLeftOut].logical_or_(flag[kBothNan]), 0));
  flag[kBothNan].logical_and_(flag[kIsNan]);
  both.masked_fill_(flag[kLeftOut].logical_or_(flag[kIsNan]).logical_or_(flag[kIsInfinite]), 0);
  at::lt_out(flag[kIsSubnormal], r.abs(), tiny).logical_and_(r.ne(0));
  at::eq_out(flag[kIsFlushed], a, 0).logical_and_(flag[kIsSubnormal]);
  // Eight flags are added at a time, since a sum of bools would first copy them into wider integers.
  const at::Tensor in_bytes = flags.view(at::kLong).sum(-1, /*keepdim=*/true).view(at::kByte);
  return {in_bytes.sum(-1, /*keepdim=*/false, both.scalar_type()), largest};
}

/// A row holds the counts; the sums of squared errors, squared references, products and scaled errors; then
/// the worst block's squared error, the largest reference, the excess, the opposed product, the worst scaled
/// error; last the worst block's squared reference, and the unit of the squares' roots.
at::Tensor reduce_pairs(const Staged& staged) {
  const at::Tensor& both = staged.values;
  const at::Tensor a = both[0];
  const at::Tensor r = both[1];
  const at::Tensor rows = upload(staged.rows, both.device());
  const std::int64_t row_count = staged.rows.back() + 1;
  const auto maxima_by_row = [&](const at::Tensor& table) {
    return table.new_zeros({table.size(0), row_count})
        .scatter_reduce_(1, rows.expand_as(table), table, "amax");
  };
  const auto [counts, largest] = flag_pairs(both, staged.wanted.tiny);

  const at::Tensor zero = largest.new_zeros({1}).expand_as(largest);
  std::vector others{largest, zero, zero, zero};
  at::Tensor total_scaled = zero;
  if (const double floor = staged.wanted.ratio_floor; floor > 0) {
    others[2] = a.mul(r).amin(-1).neg_();
    const at::Tensor x = a.abs().clamp_min_(floor);
    const at::Tensor y = r.abs().clamp_min_(floor);
    others[1] = largest_of(x.sub(y).div_(x.clamp_max_(y)));
  }
  if (staged.wanted.scaled_error) {
    const at::Tensor scaled = a.sub(r).div_(a.abs().clamp_min_(1));
    others[3] = largest_of(scaled);
    total_scaled = scaled.sum(-1);
  }
  at::Tensor unit = zero.narrow(0, 0, 1).expand({1, row_count});
  if (both.scalar_type() != at::kDouble) {  // whose range holds the square of any narrower value
    unit =
        maxima_by_row(largest_of(both).amax(0, /*keepdim=*/true)).clamp_min_(1e-37).log2_().floor_().exp2_();
    both.div_(unit.index_select(1, rows).unsqueeze(-1));
  }
  const at::Tensor along = a.sub_(r).mul(r).sum(-1);
  const at::Tensor squares = at::linalg_vector_norm(both, 2, -1).square_();

  const at::Tensor summed = at::cat({counts, squares, along.unsqueeze(0), total_scaled.unsqueeze(0)});
  others.insert(others.begin(), squares[0]);
  const at::Tensor maxima = maxima_by_row(at::stack(others));
  const at::Tensor of_worst = squares[1].mul(squares[0].eq(maxima[0].index_select(0, rows)));
  return at::cat({summed.new_zeros({summed.size(0), row_count}).index_add_(1, rows, summed).t(), maxima.t(),
                  maxima_by_row(of_worst.unsqueeze(0)).t(), unit.t()},
                 1);
}

PairSums pair_sums_of(std::span<const double> table) {
  PairSums sums;
  for (constexpr std::size_t kWidth = kFlags + 11; !table.empty(); table = table.subspan(kWidth)) {
    const auto count = [&](Flag flag) { return static_cast<std::int64_t>(table[flag]); };
    const std::span rest = table.subspan(kFlags);
    const double unit2 = rest[10] == 0 ? 1 : rest[10] * rest[10];
    merge(sums, {.error2 = rest[0] * unit2,
                 .reference2 = rest[1] * unit2,
                 .block_error2 = rest[4] * unit2,
                 .block_reference2 = rest[9] * unit2,
                 .along = rest[2] * unit2,
                 .largest = rest[5],
                 .subnormal = table[kIsSubnormal],
                 .flushed = table[kIsFlushed],
                 .excess = rest[6],
                 .least_product = -rest[7],
                 .worst_scaled = rest[8],
                 .total_scaled = rest[3],
                 .non_finite = {.nan = count(kIsNan) - count(kBothNan),
                                .infinite = count(kIsInfinite) - count(kSameInfinity),
                                .reference_only = count(kLeftOut) - count(kIsNan) - count(kIsInfinite),
                                .shared_nan = count(kBothNan),
                                .shared_infinite = count(kSameInfinity)}});
  }
  return sums;
}

at::Tensor reduce_words(const Staged& staged) {
  const std::int64_t lines = std::ssize(staged.rows);
  std::vector<std::int64_t> host = staged.rows;
  for (std::int64_t line = 0, first = 0; line < lines; ++line) {
    if (staged.rows[line] != staged.rows[first]) first = line;
    host.push_back(static_cast<std::int32_t>(checksum_weight(~static_cast<unsigned>(line - first))));
  }
  for (unsigned i = 0; i < kChecksumLine; ++i) host.push_back(static_cast<std::int32_t>(checksum_weight(i)));
  const at::Tensor given = upload(host, staged.values.device());
  const at::Tensor weights = given.slice(0, lines).to(at::kInt);
  const at::Tensor sums = staged.values[0]
                              .mul_(weights.slice(0, lines))
                              .sum(-1, /*keepdim=*/false, at::kInt)
                              .mul_(weights.slice(0, 0, lines));
  return sums.new_zeros({staged.rows.back() + 1}).index_add_(0, given.slice(0, 0, lines), sums).unsqueeze(1);
}

constexpr Reduction kPairs{.block = kBlock, .bytes_per_element = 34, .reduce = reduce_pairs};
constexpr Reduction kPairsWithRatio{.block = kBlock, .bytes_per_element = 42, .reduce = reduce_pairs};
constexpr Reduction kWords{.block = kChecksumLine, .bytes_per_element = 5, .reduce = reduce_words};

}  // namespace

Lazy<PairSums> pair_sums_in_aten(const at::Tensor& actual, const at::Tensor& reference,
                                 const PairWanted& wanted, Readout* readout) {
  const Reduction& reduction = wanted.ratio_floor > 0 || wanted.scaled_error ? kPairsWithRatio : kPairs;
  const Staging::Kind kind{&reduction, current_stream(actual.device()), widest_dtype(actual.device()),
                           wanted};
  const std::int64_t capacity = reduction.capacity(static_cast<std::int64_t>(actual.nbytes()));
  at::DimVector order(actual.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t dim) { return std::pair(-actual.stride(dim), dim); });
  const auto send = [&](Readout& to, const Readout::Target& target) {
    const auto stage = [&](const at::Tensor& a, const at::Tensor& r) {
      to.stage(kind, std::array{a, r}, capacity, capacity, target);
    };
    for_each_slice(actual.permute(order), reference.permute(order), stage, capacity);
  };
  return Readout::collect<PairSums>(readout, send, pair_sums_of);
}

Lazy<std::vector<double>> checksums_in_aten(const at::Tensor& words, std::int64_t per_sum, Readout* readout) {
  const Staging::Kind kind{&kWords, current_stream(words.device()), at::kInt, {}};
  const std::int64_t capacity =
      std::max(kWords.capacity(static_cast<std::int64_t>(words.nbytes())) / per_sum * per_sum, per_sum);
  const auto send = [&](Readout& to, const Readout::Target& target) {
    for (const at::Tensor& piece : words.split(capacity))
      to.stage(kind, {&piece, 1}, per_sum, capacity, target);
  };
  return Readout::collect<std::vector<double>>(
      readout, send, [](std::span<const double> sums) { return std::vector(sums.begin(), sums.end()); });
}

Lazy<Moments> moments_in_aten(const at::Tensor& tensor, Readout* readout) {
  const auto send = [&](Readout& to, const Readout::Target& target) {
    for_each_device_chunk(tensor, tensor, [&](const at::Tensor& x, const at::Tensor& /*same*/) {
      const at::Tensor other = x.isfinite().logical_not_();
      const at::Tensor finite = x.masked_fill(other, 0);
      const auto count = [&](const at::Tensor& flags) { return flags.sum(x.scalar_type()); };
      to.add(at::stack({x.masked_fill(other, -HUGE_VAL).max(), x.masked_fill(other, HUGE_VAL).min(),
                        finite.sum(), finite.dot(finite), count(x.isnan()), count(x.isposinf()),
                        count(x.isneginf())}),
             target);
    });
  };
  return Readout::collect<Moments>(readout, send, [](std::span<const double> table) {
    Moments sums;
    for (; !table.empty(); table = table.subspan(7)) {
      const auto count = [&](std::size_t i) { return static_cast<std::int64_t>(table[i]); };
      merge(sums, Moments{table[0], table[1], table[2], table[3], count(4), count(5), count(6)});
    }
    return sums;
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
