#include "compare/device/fused_sums.h"

#include <ATen/ops/arange.h>
#include <freebench/device.h>

#include <bit>
#include <mutex>

#include "compare/chunks.h"
#include "compare/cuda/arguments.h"
#include "compare/cuda/launcher.h"
#include "compare/device/aten_sums.h"
#include "compare/precision.h"

namespace freebench::compare {
namespace {

bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

PairSums sums_of_fused_row(std::span<const double> row) {
  const auto worst = std::bit_cast<std::uint64_t>(row[slot::kCount]);
  return sums_of_row(row.data(), std::bit_cast<double>(worst >> 32 << 32),
                     std::bit_cast<double>(worst << 32));
}

std::optional<Lazy<PairSums>> launch_pair(const at::Tensor& actual, const at::Tensor& reference,
                                          const PairWanted& wanted, Readout* readout) {
  const PairLayout layout(actual, reference);
  if (actual.numel() == 0 || layout.sizes.size() > cuda::kMostDims || actual.device() != reference.device() ||
      actual.is_neg() || reference.is_neg())
    return std::nullopt;
  const auto side_of = [](const at::Tensor& tensor, const PairLayout::Extents& strides) {
    cuda::Side side{.data = tensor.const_data_ptr(), .element = element_of(tensor.scalar_type())};
    std::ranges::copy(strides, side.strides);
    return side;
  };
  const bool is_quick = layout.is_consecutive(layout.actual) && layout.is_consecutive(layout.reference) &&
                        is_aligned(actual) && is_aligned(reference);
  cuda::PairArguments arguments{.actual = side_of(actual, layout.actual),
                                .reference = side_of(reference, layout.reference),
                                .dims = is_quick ? 0 : static_cast<int>(layout.sizes.size()),
                                .count = actual.numel(),
                                .wanted = wanted};
  std::ranges::copy(layout.sizes, arguments.sizes);
  const auto send = [&](Readout& to, const Readout::Target& target) {
    const at::Tensor row = to.zeros(actual.device(), slot::kCount + 1, at::kDouble);
    arguments.row = row.data_ptr<double>();
    const bool is_double = actual.itemsize() == 8 || reference.itemsize() == 8;
    cuda::launcher_for(actual.device().type())({is_double ? "measure_double" : "measure_float", &arguments,
                                                (actual.numel() + kBlock - 1) / kBlock,
                                                std::array{actual, reference, row}});
    to.add(row, target);
  };
  return Readout::collect<PairSums>(readout, send, sums_of_fused_row);
}

std::optional<Lazy<std::vector<double>>> launch_checksums(const at::Tensor& words, std::int64_t per_sum,
                                                          Readout* readout) {
  if (words.scalar_type() != at::kShort || !is_aligned(words)) return std::nullopt;
  const auto send = [&](Readout& to, const Readout::Target& target) {
    const at::Tensor sums = to.zeros(words.device(), (words.numel() + per_sum - 1) / per_sum, at::kInt);
    const cuda::ChecksumArguments arguments{words.const_data_ptr<short>(), words.numel(),
                                            per_sum / kChecksumLine, static_cast<unsigned*>(sums.data_ptr())};
    cuda::launcher_for(words.device().type())({"checksum", &arguments,
                                               (words.numel() + kChecksumLine - 1) / kChecksumLine,
                                               std::array{words, sums}});
    to.add(sums, target);
  };
  return Readout::collect<std::vector<double>>(
      readout, send, [](std::span<const double> sums) { return std::vector(sums.begin(), sums.end()); });
}

bool agree(const PairSums& a, const PairSums& b) {
  const auto numbers = [](const PairSums& sums) {
    const NonFinite& counts = sums.non_finite;
    const std::array whole{counts.nan, counts.infinite, counts.reference_only, counts.shared_nan,
                           counts.shared_infinite};
    std::vector all{sums.error2, sums.reference2,    sums.block_error2, sums.block_reference2,
                    sums.along,  sums.largest,       sums.subnormal,    sums.flushed,
                    sums.excess, sums.least_product, sums.worst_scaled, sums.total_scaled};
    all.insert(all.end(), whole.begin(), whole.end());
    return all;
  };
  return std::ranges::equal(numbers(a), numbers(b),
                            [](double x, double y) { return std::abs(x - y) <= 1e-4 * std::abs(y); });
}

/// On values that reach every slot, in every dtype, consecutive and strided.
void test_against_aten(c10::Device device) {
  const at::Tensor exact = at::arange(20001, at::kDouble).mul_(0.37).sin_().add_(1.5);
  exact.slice(0, 0, 40).mul_(1e-6);
  const at::Tensor off = exact.mul(at::arange(20001, at::kDouble).mul_(1e-5).add_(1));
  const std::array<std::pair<double, double>, 7> unusual{
      {{NAN, 1}, {NAN, NAN}, {INFINITY, 3}, {INFINITY, INFINITY}, {1, -INFINITY}, {0, 1e-6}, {-1, 1}}};
  for (std::int64_t i = 0; const auto& [a, r] : unusual) {
    off[i += 900].fill_(a);
    exact[i].fill_(r);
  }
  const PairWanted wanted{.tiny = kFloat16.smallest_normal, .ratio_floor = 1e-3, .scaled_error = true};
  for (const at::ScalarType dtype : kDtypes) {
    const at::Tensor a = off.to(dtype).to(device);
    const at::Tensor r = exact.to(c10::isReducedFloatingType(dtype) ? at::kFloat : at::kDouble).to(device);
    for (const std::int64_t step : {1, 3}) {
      const auto part = [&](const at::Tensor& all) { return all.slice(0, 0, std::nullopt, step); };
      const auto fused = launch_pair(part(a), part(r), wanted, nullptr);
      if (!fused || !agree(**fused, *pair_sums_in_aten(part(a), part(r), wanted, nullptr)))
        throw std::runtime_error(c10::str("its measures of ", dtype, " are wrong"));
    }
    const at::Tensor words = a.view(at::kShort);
    const auto fused = launch_checksums(words, 2 * kChecksumLine, nullptr);
    if (!fused || **fused != *checksums_in_aten(words, 2 * kChecksumLine, nullptr))
      throw std::runtime_error("its checksums are wrong");
  }
}

std::mutex kernels_mutex;
std::vector<std::string> new_failures;

FusedKernels try_fused_kernels(c10::Device device) {
  if (cuda::launcher_for(device.type()) == nullptr || default_route() == Route::kAten ||
      widest_dtype(device) != at::kDouble)
    return {};
  try {
    test_against_aten(device);
    return {.are_used = true};
  } catch (const c10::NotImplementedError&) {
    return {};
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return {.failure = new_failures.emplace_back(text.substr(0, text.find('\n')))};
  }
}

}  // namespace

const FusedKernels& fused_kernels(c10::Device device) {
  static std::unordered_map<c10::Device, FusedKernels> known;
  const std::scoped_lock lock(kernels_mutex);
  if (!known.contains(device)) known.emplace(device, try_fused_kernels(device));
  return known[device];
}

std::vector<std::string> fused_kernel_failures() {
  const std::scoped_lock lock(kernels_mutex);
  return std::exchange(new_failures, {});
}

std::optional<Lazy<PairSums>> fused_pair_sums(const at::Tensor& actual, const at::Tensor& reference,
                                              const PairWanted& wanted, Readout* readout) {
  return fused_kernels(actual.device()).are_used ? launch_pair(actual, reference, wanted, readout)
                                                 : std::nullopt;
}

std::optional<Lazy<std::vector<double>>> fused_checksums(const at::Tensor& words, std::int64_t per_sum,
                                                         Readout* readout) {
  return fused_kernels(words.device()).are_used ? launch_checksums(words, per_sum, readout) : std::nullopt;
}

}  // namespace freebench::compare

std::string freebench::measuring_on(c10::Device device) {
  if (device.is_cpu()) return std::string(compare::name_of(compare::default_route())) + " kernels";
  const compare::FusedKernels& kernels = compare::fused_kernels(device);
  if (kernels.are_used) return "the fused kernel, which agrees with ATen operations";
  const std::string path =
      compare::widest_dtype(device) == at::kDouble ? "ATen operations" : "ATen operations, without float64";
  return kernels.failure.empty() ? path : path + "; the fused kernel is not used, since " + kernels.failure;
}
