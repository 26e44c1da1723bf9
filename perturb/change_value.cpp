#include "perturb/layers.h"

namespace freebench::perturb {
namespace {

/// Swaps x[0] and x[-1], or x[0][0] and x[-1][-1] from two dimensions up.
at::Tensor swap_ends(const at::Tensor& x) {
  if (x.dim() == 0 || x.size(0) * (x.dim() > 1 ? x.size(1) : 1) < 2) return {};
  const auto end = [](const at::Tensor& tensor, std::int64_t index) {
    return tensor.dim() > 1 ? tensor[index][index] : tensor[index];
  };
  at::Tensor swapped = x.clone();
  end(swapped, 0).copy_(end(x, -1));
  end(swapped, -1).copy_(end(x, 0));
  return swapped;
}

}  // namespace

std::shared_ptr<const Layer> change_value() { return std::make_shared<FirstInput>(swap_ends); }

}  // namespace freebench::perturb
