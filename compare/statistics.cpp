#include "compare/statistics.h"

#include <boost/crc.hpp>
#include <cmath>
#include <limits>

#include "compare/chunks.h"
#include "compare/device/aten_sums.h"
#include "compare/precision.h"

namespace freebench::compare {
namespace {

Summary summary_of(const Moments& finite, std::int64_t count) {
  const double nan = finite.nans > 0 ? std::numeric_limits<double>::quiet_NaN() : 0;
  const double above = finite.above > 0 ? HUGE_VAL : 0;
  const double below = finite.below > 0 ? HUGE_VAL : 0;
  return {.max = nan + (finite.above > 0 ? above : finite.max),
          .min = nan + (finite.below > 0 ? -below : finite.min),
          .mean = nan + above - below + (finite.sum / static_cast<double>(count)),
          .norm = nan + above + below + std::sqrt(finite.squares),
          .finite = finite};
}

}  // namespace

Lazy<Summary> summary(const at::Tensor& tensor, Readout* readout, Route route) {
  const std::int64_t count = tensor.numel();
  const Kernels* kernels = kernels_for(tensor, route);
  if (kernels == nullptr) {
    const Lazy<Moments> sums = moments_in_aten(tensor, readout);
    return sums.is_ready() ? summary_of(*sums, count)
                           : Lazy<Summary>([=] { return summary_of(*sums, count); });
  }
  const auto moments = [&](const at::Tensor& values) {
    return HostChunks(values, values)
        .sum<Moments>([&](Run run, Run /*same*/, std::int64_t size, Moments& sums) {
          kernels->moments(run, size, sums);
        });
  };
  if (find_precision(tensor.scalar_type()) != nullptr) return summary_of(moments(tensor), count);
  Moments all;
  for_each_slice(tensor, tensor, [&](const at::Tensor& slice, const at::Tensor& /*same*/) {
    merge(all, moments(slice.to(at::kDouble)));
  });
  return summary_of(all, count);
}

std::uint32_t crc_of(const at::Tensor& tensor) {
  boost::crc_32_type crc;
  for_each_slice(tensor, tensor, [&](const at::Tensor& slice, const at::Tensor& /*same*/) {
    const at::Tensor host = slice.cpu().resolve_conj().resolve_neg().contiguous();
    const at::Tensor chunk = host.scalar_type() == at::kBFloat16 ? host.to(at::kFloat) : host;
    crc.process_bytes(chunk.const_data_ptr(), chunk.nbytes());
  });
  return crc.checksum();
}

Statistics statistics(const at::Tensor& tensor, const StatisticsWanted& wanted, Route route) {
  const Kernels* kernels = kernels_of(route == Route::kAten ? Route::kBaseline : route);
  const Element element = element_of(tensor.scalar_type());
  Statistics result;
  result.at_most.resize(wanted.bounds.size());
  result.directions.resize(wanted.directions ? tensor.numel() : 0);
  Moments moments;
  Distribution distribution{.bounds = wanted.bounds.data(),
                            .bound_count = std::ssize(wanted.bounds),
                            .at_most = result.at_most.data(),
                            .directions = wanted.directions ? result.directions.data() : nullptr};
  boost::crc_32_type crc;
  for_each_slice(tensor, tensor, [&](const at::Tensor& slice, const at::Tensor& /*same*/) {
    const at::Tensor chunk = slice.cpu().resolve_neg().contiguous();
    const Run run{.data = chunk.const_data_ptr(), .element = element};
    kernels->moments(run, chunk.numel(), moments);
    kernels->distribution(run, chunk.numel(), distribution);
    if (!wanted.checksum) return;
    const at::Tensor singles = chunk.to(at::kFloat);
    crc.process_bytes(singles.const_data_ptr(), singles.nbytes());
  });
  result.summary = summary_of(moments, tensor.numel());
  result.zeros = distribution.zeros;
  result.checksum = crc.checksum();
  return result;
}

}  // namespace freebench::compare
