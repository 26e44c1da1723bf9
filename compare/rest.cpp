// See Note [Huge values].
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/binades.h"
#include "compare/chunks.h"
#include "compare/measures.h"

namespace freebench::compare {
namespace {

constexpr int kHighest = Binades::kLowest + Binades::kCount - 1;
constexpr double kMostInBinade = 4;  // of a value or a difference; it bounds those beyond the last
using Block = std::array<double, kBlock>;

template <class T>
void convert(const void* data, std::int64_t first, std::int64_t count, Block& into) {
  std::copy_n(static_cast<const T*>(data) + first, count, into.begin());
}

void read(Run run, std::int64_t first, std::int64_t count, Block& into) {
  constexpr std::array kConverters{convert<c10::Half>, convert<c10::BFloat16>, convert<float>,
                                   convert<double>};
  kConverters.at(static_cast<std::size_t>(run.element))(run.data, first, count, into);
}

void add_to_binades(Run actual, Run reference, std::int64_t count, Binades& binades) {
  constexpr int kBias = 1023;
  constexpr int kMantissaBits = 52;
  Block a;
  Block r;
  for (std::int64_t first = 0; first < count; first += kBlock) {
    const std::int64_t size = std::min(count - first, kBlock);
    read(actual, first, size, a);
    read(reference, first, size, r);
    for (std::int64_t i = 0; i < size; ++i) {
      const double larger = std::max(std::abs(a[i]), std::abs(r[i]));
      if (larger == 0 || !std::isfinite(a[i]) || !std::isfinite(r[i])) continue;
      const int exponent =
          std::clamp(static_cast<int>(std::bit_cast<std::uint64_t>(larger) >> kMantissaBits) - kBias,
                     Binades::kLowest, kHighest);
      const auto scale = std::bit_cast<double>(static_cast<std::uint64_t>(kBias - exponent) << kMantissaBits);
      const double value = std::min(std::abs(r[i]) * scale, kMostInBinade);
      const double error = std::min(std::abs(a[i] - r[i]) * scale, kMostInBinade);
      Binades::Sums& sums = binades.sums[exponent - Binades::kLowest];
      sums = {sums.count + 1, sums.reference + value, sums.reference2 + (value * value),
              sums.error2 + (error * error)};
    }
  }
}

/// A row for each binade, with the members of Binades::Sums.
at::Tensor binades_in_aten(const at::Tensor& actual, const at::Tensor& reference) {
  at::Tensor table;
  for_each_device_chunk(actual, reference, [&](const at::Tensor& all_a, const at::Tensor& all_r) {
    const at::Tensor is_left_out = all_a.isfinite().logical_and_(all_r.isfinite()).logical_not_();
    const at::Tensor a = all_a.masked_fill(is_left_out, 0);
    const at::Tensor r = all_r.masked_fill(is_left_out, 0);
    const at::Tensor larger = a.abs().maximum(r.abs());
    const at::Tensor exponent = larger.log2().floor_().clamp_(Binades::kLowest, kHighest);
    const at::Tensor unit = exponent.exp2();
    const at::Tensor value = r.abs().div_(unit).clamp_max_(kMostInBinade);
    const at::Tensor error = a.sub(r).abs_().div_(unit).clamp_max_(kMostInBinade);
    const at::Tensor rows = exponent.sub(Binades::kLowest).to(at::kLong);
    if (!table.defined()) table = a.new_zeros({4, Binades::kCount});
    std::int64_t member = 0;
    for (const at::Tensor& terms : {larger.sign(), value, value.square(), error.square()})
      table.select(0, member++).index_add_(0, rows, terms);
  });
  return table.t().contiguous();
}

}  // namespace

Lazy<Rest> rest_of(const at::Tensor& actual, const at::Tensor& reference, Readout* readout, Route route) {
  const std::int64_t count = actual.numel();
  if (count == 0) return Rest();
  if (kernels_for(actual, route) != nullptr && kernels_for(reference, route) != nullptr)
    return freebench::rest_of(HostChunks(actual, reference).sum<Binades>(add_to_binades), count);
  return Readout::fetch<Rest>(
      readout, binades_in_aten(actual, reference), [count](std::span<const double> table) {
        Binades binades;
        for (std::size_t i = 0; i < binades.sums.size(); ++i)
          binades.sums[i] = {table[4 * i], table[(4 * i) + 1], table[(4 * i) + 2], table[(4 * i) + 3]};
        return freebench::rest_of(binades, count);
      });
}

}  // namespace freebench::compare
