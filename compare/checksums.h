// Notices a change in memory, and where.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "compare/kernels.h"

namespace freebench::compare {

inline constexpr std::int64_t kChecksumBytes = 4096;

/// One checksum for each of the blocks from `first` up to `last` of the tensor's storage. The last may be
/// short.
void checksums(const Kernels& kernels, const at::Tensor& tensor, std::int64_t first, std::int64_t last,
               std::uint64_t* into);
/// The same as a tensor on the device. It is a plain sum of words, which misses a reordering within one
/// block.
at::Tensor checksums_on_device(const at::Tensor& tensor, std::int64_t first, std::int64_t last);

/// All of a storage, as one dimension of `dtype`.
at::Tensor flat_view(const c10::Storage& storage, at::ScalarType dtype);

}  // namespace freebench::compare
