#include "compare/checksums.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "compare/device/aten_sums.h"
#include "compare/device/fused_sums.h"

namespace freebench::compare {

at::Tensor flat_view(const c10::Storage& storage, at::ScalarType dtype) {
  const auto count = static_cast<std::int64_t>(storage.nbytes() / c10::elementSize(dtype));
  return at::empty({0}, at::TensorOptions(dtype).device(storage.device())).set_(storage, 0, {count}, {1});
}

void checksums(const Kernels& kernels, const at::Tensor& tensor, std::int64_t first, std::int64_t last,
               std::uint64_t* into) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  const auto* data = static_cast<const char*>(tensor.storage().data());
  for (std::int64_t at = first * kChecksumBytes; at < last * kChecksumBytes; at += kChecksumBytes)
    *into++ = kernels.checksum(data + at, std::min(kChecksumBytes, bytes - at));
}

std::int64_t checksum_bytes(const c10::Storage& storage) {
  if (storage.device().is_cpu()) return kChecksumBytes;
  return static_cast<std::int64_t>(std::max<std::size_t>(std::bit_ceil(storage.nbytes()) / 256, 1 << 16));
}

Lazy<std::vector<double>> checksums_on_device(const c10::Storage& storage, std::int64_t first,
                                              std::int64_t last, Readout* readout) {
  const at::ScalarType word = storage.nbytes() % 2 == 0 ? at::kShort : at::kByte;
  const auto per_sum = static_cast<std::int64_t>(checksum_bytes(storage) / c10::elementSize(word));
  const at::Tensor words = flat_view(storage, word).slice(0, first * per_sum, last * per_sum);
  if (auto fused = fused_checksums(words, per_sum, readout)) return std::move(*fused);
  return checksums_in_aten(words, per_sum, readout);
}

}  // namespace freebench::compare
