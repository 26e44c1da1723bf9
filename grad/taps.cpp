#include "grad/taps.h"

#include <torch/csrc/autograd/function.h>

#include "intercept/tensors.h"

namespace freebench::grad {
namespace {

torch::autograd::Node* node_made_since(const at::TensorBase& tensor, std::uint64_t first_node) {
  torch::autograd::Node* node = tensor.requires_grad() ? tensor.grad_fn().get() : nullptr;
  return node != nullptr && node->sequence_nr() >= first_node ? node : nullptr;
}

}  // namespace

at::Tensor Tap::cotangent(std::span<const at::Tensor> gradients) const {
  const at::Tensor& arrived = gradients[gradient];
  if (!arrived.defined()) return {};
  if (const std::optional<Skip> reason = intercept::skip_reason(arrived)) throw Skipped{*reason};
  return window ? window->of(arrived.tensor_data()) : arrived.tensor_data();
}

std::map<torch::autograd::Node*, std::vector<Tap>> taps_of(std::span<const at::Tensor> results,
                                                           std::uint64_t first_node) {
  std::map<torch::autograd::Node*, std::vector<Tap>> taps;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const at::Tensor& result = results[i];
    if (!result.defined() || !result.requires_grad()) continue;
    // A view's own node is bypassed once the view or its base is written in place, so prefer the base's.
    const bool has_base = result.is_view() && result._base().scalar_type() == result.scalar_type();
    if (torch::autograd::Node* base = has_base ? node_made_since(result._base(), first_node) : nullptr) {
      taps[base].push_back({.result = i,
                            .gradient = static_cast<std::size_t>(result._base().output_nr()),
                            .window = Window(result, result._base())});
    } else if (torch::autograd::Node* own = node_made_since(result, first_node)) {
      taps[own].push_back({.result = i, .gradient = static_cast<std::size_t>(result.output_nr())});
    }
  }
  return taps;
}

}  // namespace freebench::grad
