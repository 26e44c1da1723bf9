#include "compare/measures.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "compare/chunks.h"
#include "compare/device_sums.h"
#include "compare/merge.h"
#include "compare/precision.h"

namespace freebench::compare {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Sums a pair by `kernel` where the route and the tensors allow it, and by `on_device` elsewhere.
template <class Sums, class Kernel, class... Extra>
Sums sum_pair(const at::Tensor& actual, const at::Tensor& reference, Route route, Kernel Kernels::* kernel,
              Sums (*on_device)(const at::Tensor&, const at::Tensor&, Extra...), Extra... extra) {
  if (actual.sizes() != reference.sizes()) {
    throw std::invalid_argument(
        c10::str("expected two tensors of one shape, got ", actual.sizes(), " and ", reference.sizes()));
  }
  const auto on_host = [](const at::Tensor& tensor) {
    precision_of(tensor.scalar_type());
    return tensor.is_cpu() && !tensor.is_neg();
  };
  const Kernels* kernels = kernels_of(route);
  if (!on_host(actual) || !on_host(reference) || kernels == nullptr)
    return on_device(actual, reference, extra...);

  const HostChunks chunks(actual, reference);
  c10::SmallVector<Sums, 4> partial(chunks.count());
  chunks.for_each([&](std::int64_t chunk, Run a, Run r, std::int64_t count) {
    (kernels->*kernel)(a, r, count, extra..., partial[chunk]);
  });
  Sums sums;
  for (const Sums& chunk : partial) merge(sums, chunk);
  return sums;
}

}  // namespace

Ratio ratio(const at::Tensor& actual, const at::Tensor& reference, double floor, Route route) {
  const RatioSums sums = sum_pair(actual, reference, route, &Kernels::ratio, device_ratio, floor);
  return {.excess = mismatches(sums.non_finite) > 0 ? kInfinity : sums.excess,
          .sign_flipped = sums.least_product < -floor * floor,
          .non_finite = sums.non_finite};
}

ScaledError scaled_error(const at::Tensor& actual, const at::Tensor& reference, Route route) {
  const ScaledErrorSums sums =
      sum_pair(actual, reference, route, &Kernels::scaled_error, device_scaled_error);
  return {.worst = mismatches(sums.non_finite) > 0 ? kInfinity : sums.worst,
          .mean = sums.total / static_cast<double>(std::max<std::int64_t>(actual.numel(), 1)),
          .non_finite = sums.non_finite};
}

Distance distance(const at::Tensor& actual, const at::Tensor& reference, Route route) {
  const double tiny = precision_of(actual.scalar_type()).smallest_normal;
  const DistanceSums sums = sum_pair(actual, reference, route, &Kernels::distance, device_distance, tiny);
  const double blocks = std::max(1.0, static_cast<double>(actual.numel()) / kBlock);
  const double block_scale2 = std::max(sums.block_reference2, sums.reference2 / blocks);
  return {.count = actual.numel(),
          .error = std::sqrt(sums.error2),
          .reference = std::sqrt(sums.reference2),
          .worst_block = sums.block_error2 == 0 ? 0 : std::sqrt(sums.block_error2 / block_scale2),
          .along = sums.along,
          .largest = sums.largest,
          .subnormal = static_cast<std::int64_t>(sums.subnormal),
          .flushed = static_cast<std::int64_t>(sums.flushed),
          .non_finite = sums.non_finite};
}

}  // namespace freebench::compare
