// Measuring by the fused kernels of compare/cuda/, where a device has them.
#pragma once

#include <optional>
#include <string>

#include "compare/kernels.h"
#include "compare/readout.h"

namespace freebench::compare {

struct FusedKernels {
  bool are_used = false;
  std::string failure;  ///< why not, if the device should have them
};

/// The first call for a device compiles the kernels, and compares their results with those of ATen
/// operations.
const FusedKernels& fused_kernels(c10::Device device);

/// The failures that have not been asked for before.
std::vector<std::string> fused_kernel_failures();

/// Each is like its namesake in aten_sums.h. It gives nothing if the kernels are not used, or not for such
/// tensors.
std::optional<Lazy<PairSums>> fused_pair_sums(const at::Tensor& actual, const at::Tensor& reference,
                                              const PairWanted& wanted, Readout* readout);
std::optional<Lazy<std::vector<double>>> fused_checksums(const at::Tensor& words, std::int64_t per_sum,
                                                         Readout* readout);

}  // namespace freebench::compare
