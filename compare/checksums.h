// Notices a change in memory, and where.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace freebench::compare {

inline constexpr std::int64_t kChecksumBytes = 4096;

/// One checksum for each of the blocks from `first` up to `last` of the tensor's storage. The last may be
/// short.
void checksums(const at::Tensor& tensor, std::int64_t first, std::int64_t last, std::uint64_t* into);

/// All of a storage, as one dimension of `dtype`.
at::Tensor flat_view(const c10::Storage& storage, at::ScalarType dtype);

}  // namespace freebench::compare
