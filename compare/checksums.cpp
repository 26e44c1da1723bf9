#include "compare/checksums.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <algorithm>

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

at::Tensor checksums_on_device(const at::Tensor& tensor, std::int64_t first, std::int64_t last) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  const at::ScalarType word = bytes % 2 == 0 ? at::kShort : at::kByte;
  const auto per_block = static_cast<std::int64_t>(kChecksumBytes / c10::elementSize(word));
  const at::Tensor words = flat_view(tensor.storage(), word).slice(0, first * per_block, last * per_block);
  const at::Tensor padded = at::constant_pad_nd(words, {0, ((last - first) * per_block) - words.numel()});
  return padded.view({last - first, per_block}).sum(1, /*keepdim=*/false, at::kInt);
}

}  // namespace freebench::compare
