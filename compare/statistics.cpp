#include "compare/statistics.h"

#include <boost/crc.hpp>
#include <cmath>
#include <limits>

#include "compare/chunks.h"
#include "compare/precision.h"

namespace freebench::compare {

Statistics statistics(const at::Tensor& tensor, const StatisticsWanted& wanted, Route route) {
  const Kernels* kernels = kernels_of(route == Route::kAten ? Route::kBaseline : route);
  const Element element = precision_of(tensor.scalar_type()).element;
  Statistics result;
  result.at_most.resize(wanted.bounds.size());
  result.directions.resize(wanted.directions ? tensor.numel() : 0);
  ValueSums sums{.max = -HUGE_VAL,
                 .min = HUGE_VAL,
                 .bounds = wanted.bounds.data(),
                 .bound_count = std::ssize(wanted.bounds),
                 .at_most = result.at_most.data(),
                 .directions = wanted.directions ? result.directions.data() : nullptr};
  boost::crc_32_type crc;
  for_each_slice(tensor, tensor, [&](const at::Tensor& slice, const at::Tensor& /*same*/) {
    const at::Tensor chunk = slice.cpu().resolve_neg().contiguous();
    kernels->values({.data = chunk.const_data_ptr(), .element = element}, chunk.numel(), sums);
    if (!wanted.checksum) return;
    const at::Tensor singles = chunk.to(at::kFloat);
    crc.process_bytes(singles.const_data_ptr(), singles.nbytes());
  });
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  result.max = sums.nans > 0 ? kNan : sums.max;
  result.min = sums.nans > 0 ? kNan : sums.min;
  result.norm = std::sqrt(sums.squares);
  result.zeros = sums.zeros;
  result.nans = sums.nans;
  result.checksum = crc.checksum();
  return result;
}

}  // namespace freebench::compare
