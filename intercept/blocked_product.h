// A product of matrices that lie on the host, because they are too large for their device's limit.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace freebench::intercept {

/// For the arguments of `mm` or `addmm`. The device computes it block by block, within `bytes`; the result is
/// on the host.
at::Tensor product_in_blocks(std::span<const c10::IValue> arguments, at::Device device, std::int64_t bytes);

}  // namespace freebench::intercept
