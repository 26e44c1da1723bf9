// Tensors in, numbers out. All measures come from one pass over two tensors of one shape, in any of the four
// floating dtypes, with any strides. The tensors may be on different devices.
#pragma once

#include <ATen/core/Tensor.h>

#include "compare/kernels.h"
#include "compare/readout.h"
#include "compare/route.h"

namespace freebench::compare {

/// With a `readout`, what a device measures stays there until that is read. `wanted.tiny` is filled in if it
/// is 0. `actual` may also hold float8 or integers, which are converted first.
Lazy<Measures> measure(const at::Tensor& actual, const at::Tensor& reference, PairWanted wanted = {},
                       Readout* readout = nullptr, Route route = default_route());

/// A second pass, which measure() makes by itself if it has the first one's result at once and that calls for
/// it.
Lazy<Rest> rest_of(const at::Tensor& actual, const at::Tensor& reference, Readout* readout = nullptr,
                   Route route = default_route());

inline Distance distance(const at::Tensor& actual, const at::Tensor& reference,
                         Route route = default_route()) {
  return measure(actual, reference, {}, nullptr, route)->distance;
}

/// A copy of a tensor with noise, and its measures against that tensor, from one pass.
std::pair<at::Tensor, Lazy<Measures>> with_noise(const at::Tensor& tensor, Noise noise,
                                                 Readout* readout = nullptr, Route route = default_route());

/// Whether most of the squared error lies where the reference is below the normal range of actual's dtype. If
/// the tensors are undefined, whether most of the values do. For explaining a finding: it makes several
/// passes.
bool is_mostly_underflow(const Distance& distance, const at::Tensor& actual, const at::Tensor& reference);

/// The sum is `result` times `scale`.
Lazy<ReductionLoss> reduction_loss(const at::Tensor& share, const at::Tensor& result, int ranks, double scale,
                                   Readout* readout);

}  // namespace freebench::compare
