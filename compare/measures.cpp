#include "compare/measures.h"

#include <ATen/ops/empty_like.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "common/binades.h"
#include "compare/chunks.h"
#include "compare/device/aten_sums.h"
#include "compare/device/fused_sums.h"
#include "compare/merge.h"
#include "compare/precision.h"

namespace freebench::compare {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Measures measures_of(const PairSums& sums, std::int64_t count, double floor) {
  const double blocks = std::max(1.0, static_cast<double>(count) / kBlock);
  const double block_scale2 = std::max(sums.block_reference2, sums.reference2 / blocks);
  const bool mismatch = mismatches(sums.non_finite) > 0;
  return {
      .distance = {.count = count,
                   .error = std::sqrt(sums.error2),
                   .reference = std::sqrt(sums.reference2),
                   .worst_block = sums.block_error2 == 0 ? 0 : std::sqrt(sums.block_error2 / block_scale2),
                   .along = sums.along,
                   .largest = sums.largest,
                   .subnormal = static_cast<std::int64_t>(sums.subnormal),
                   .flushed = static_cast<std::int64_t>(sums.flushed),
                   .non_finite = sums.non_finite},
      .ratio = {.excess = mismatch ? kInfinity : sums.excess,
                .sign_flipped = sums.least_product < -floor * floor},
      .scaled_error = {.worst = mismatch ? kInfinity : sums.worst_scaled,
                       .mean = sums.total_scaled / static_cast<double>(std::max<std::int64_t>(count, 1))}};
}

}  // namespace

Lazy<Measures> measure(const at::Tensor& actual, const at::Tensor& reference, PairWanted wanted,
                       Readout* readout, Route route) {
  if (actual.sizes() != reference.sizes()) {
    throw std::invalid_argument(
        c10::str("expected two tensors of one shape, got ", actual.sizes(), " and ", reference.sizes()));
  }
  precision_of(reference.scalar_type());
  if (wanted.tiny == 0) wanted.tiny = format_of(actual.scalar_type()).smallest_normal;
  if (find_precision(actual.scalar_type()) == nullptr)
    return measure(actual.to(actual.itemsize() > 2 ? reference.scalar_type() : at::kFloat), reference, wanted,
                   readout, route);
  const auto finish = [count = actual.numel(), floor = wanted.ratio_floor](const PairSums& sums) {
    return measures_of(sums, count, floor);
  };
  const auto with_rest = [&](const PairSums& sums) {
    Measures measures = finish(sums);
    if (sums.largest >= kLeastHuge) measures.distance.rest = *rest_of(actual, reference, nullptr, route);
    return measures;
  };
  const Kernels* kernels = kernels_for(actual, route);
  if (kernels == nullptr || kernels_for(reference, route) == nullptr) {
    std::optional<Lazy<PairSums>> sums = fused_pair_sums(actual, reference, wanted, readout);
    if (!sums) sums = pair_sums_in_aten(actual, reference, wanted, readout);
    if (sums->is_ready()) return with_rest(**sums);
    return Lazy<Measures>([finish, later = std::move(*sums)] { return finish(*later); });
  }
  return with_rest(
      HostChunks(actual, reference).sum<PairSums>([&](Run a, Run r, std::int64_t count, PairSums& sums) {
        kernels->pair(a, r, count, wanted, sums);
      }));
}

std::pair<at::Tensor, Lazy<Measures>> with_noise(const at::Tensor& tensor, Noise noise, Readout* readout,
                                                 Route route) {
  const Kernels* kernels = kernels_for(tensor, route);
  if (kernels == nullptr) {
    const at::Tensor moved = with_noise_on_device(tensor, noise);
    return {moved, measure(moved, tensor, {}, readout, route)};
  }
  const at::Tensor moved = at::empty_like(tensor);  // dense, so each of its chunks is its own memory
  const PairWanted wanted{.tiny = precision_of(tensor.scalar_type()).smallest_normal};
  const auto sums =
      HostChunks(moved, tensor).sum<PairSums>([&](Run to, Run from, std::int64_t count, PairSums& chunk) {
        kernels->add_noise(from, count, noise, const_cast<void*>(to.data));  // NOLINT(*-const-cast)
        kernels->pair(to, from, count, wanted, chunk);
      });
  return {moved, measures_of(sums, tensor.numel(), 0)};
}

}  // namespace freebench::compare
