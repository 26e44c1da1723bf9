#include "handlers/samples.h"

namespace freebench::handlers {
namespace {

constexpr std::int64_t kSampleSize = 1024;
/// Values that are taken side by side, since the time goes into fetching cache lines.
constexpr std::int64_t kRun = 8;

/// It is odd, so that every column is met.
std::int64_t stride_of(std::int64_t count) { return ((count / (kSampleSize / kRun)) + 1) | 1; }

template <class T>
rules::Sample runs_of(const T* data, std::int64_t count, std::int64_t stride) {
  rules::Sample sample;
  sample.reserve(kSampleSize);
  for (std::int64_t first = 0; first + kRun <= count; first += stride)
    sample.insert(sample.end(), data + first, data + first + kRun);
  return sample;
}

}  // namespace

at::Tensor sampled_part(const at::Tensor& flat) {
  return flat.numel() <= kSampleSize ? flat : flat.unfold(0, kRun, stride_of(flat.numel()));
}

compare::Lazy<rules::Sample> sample_of(const at::Tensor& tensor, compare::Readout* readout) {
  const auto as_sample = [](std::span<const double> values) {
    return rules::Sample(values.begin(), values.end());
  };
  const std::int64_t count = tensor.numel();

  if (tensor.is_cpu() && !tensor.is_neg() && tensor.is_contiguous()) {
    const auto take = [&]<class T>(const T* data) {
      return count <= kSampleSize ? rules::Sample(data, data + count)
                                  : runs_of(data, count, stride_of(count));
    };
    if (tensor.scalar_type() == at::kBFloat16) return take(tensor.const_data_ptr<at::BFloat16>());
    if (tensor.scalar_type() == at::kHalf) return take(tensor.const_data_ptr<at::Half>());
    if (tensor.scalar_type() == at::kFloat) return take(tensor.const_data_ptr<float>());
    if (tensor.scalar_type() == at::kDouble) return take(tensor.const_data_ptr<double>());
  }

  return compare::Readout::fetch<rules::Sample>(readout, sampled_part(tensor.reshape({-1})), as_sample);
}

}  // namespace freebench::handlers
