// The kernels of kernels.h again, in ATen operations, for any device. They read nothing from it: each returns
// a table of numbers on the device, with a row for each chunk, and has a function that sums the table up.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "compare/kernels.h"

namespace freebench::compare {

at::Tensor pair_table(const at::Tensor& actual, const at::Tensor& reference, const PairWanted& wanted);
PairSums pair_sums(std::span<const double> table);

at::Tensor moments_table(const at::Tensor& tensor);
Moments moments_of(std::span<const double> table);

/// A copy with noise, as Kernels::add_noise makes it.
at::Tensor with_noise_on_device(const at::Tensor& tensor, Noise noise);

}  // namespace freebench::compare
