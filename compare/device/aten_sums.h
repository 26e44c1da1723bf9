// The kernels of kernels.h again, in ATen operations, for any device. See Note [Measuring in batches].
#pragma once

#include "compare/kernels.h"
#include "compare/readout.h"

namespace freebench::compare {

Lazy<PairSums> pair_sums_in_aten(const at::Tensor& actual, const at::Tensor& reference,
                                 const PairWanted& wanted, Readout* readout);

/// One for each `per_sum` of the flat integers; that is a multiple of kChecksumLine.
Lazy<std::vector<double>> checksums_in_aten(const at::Tensor& words, std::int64_t per_sum, Readout* readout);

Lazy<Moments> moments_in_aten(const at::Tensor& tensor, Readout* readout);

/// A copy with noise, as Kernels::add_noise makes it.
at::Tensor with_noise_on_device(const at::Tensor& tensor, Noise noise);

}  // namespace freebench::compare
