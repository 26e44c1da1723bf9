#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace freebench::perturb {

/// One product for each group. `ends` cut the rows of a matrix `a`, the columns of a matrix `b`, or what two
/// matrices share. Whatever lies beyond the last end is not computed: it is taken from `rest`, if that is
/// defined.
at::Tensor grouped_mm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& ends,
                      const at::Tensor& rest);

}  // namespace freebench::perturb
