// Notices a change in memory, and where.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "compare/kernels.h"
#include "compare/readout.h"

namespace freebench::compare {

inline constexpr std::int64_t kChecksumBytes = 4096;

/// One checksum for each of the blocks from `first` up to `last` of the tensor's storage. The last may be
/// short.
void checksums(const Kernels& kernels, const at::Tensor& tensor, std::int64_t first, std::int64_t last,
               std::uint64_t* into);
/// A device's blocks are larger, so that few numbers go to the host.
std::int64_t checksum_bytes(const c10::Storage& storage);

/// The same for a device, in blocks of that size.
Lazy<std::vector<double>> checksums_on_device(const c10::Storage& storage, std::int64_t first,
                                              std::int64_t last, Readout* readout);

/// All of a storage, as one dimension of `dtype`.
at::Tensor flat_view(const c10::Storage& storage, at::ScalarType dtype);

}  // namespace freebench::compare
