// Where in autograd's graph the gradients of a call's results can be read.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <span>
#include <vector>

namespace torch::autograd {
struct Node;
}

namespace freebench::grad {

/// Where a view lies within its base.
struct Window {
  Window(const at::TensorBase& view, const at::TensorBase& base)
      : sizes(view.sizes()),
        strides(view.strides()),
        base_strides(base.strides()),
        offset(view.storage_offset() - base.storage_offset()) {}

  [[nodiscard]] at::Tensor of(at::Tensor gradient) const {
    if (gradient.strides() != at::IntArrayRef(base_strides)) {
      gradient = gradient.new_empty_strided(gradient.sizes(), base_strides).copy_(gradient);
    }
    return gradient.as_strided(sizes, strides, gradient.storage_offset() + offset);
  }

  at::DimVector sizes, strides, base_strides;
  std::int64_t offset;
};

/// Which of a node's incoming gradients is the cotangent of which result.
struct Tap {
  std::size_t result;
  std::size_t gradient;
  std::optional<Window> window;

  /// Undefined if none has come. Throws Skipped.
  [[nodiscard]] at::Tensor cotangent(std::span<const at::Tensor> gradients) const;
};

/// For the results that have a node from `first_node`, a sequence number, on.
std::map<torch::autograd::Node*, std::vector<Tap>> taps_of(std::span<const at::Tensor> results,
                                                           std::uint64_t first_node);

}  // namespace freebench::grad
