#include "intercept/tensors.h"
#include "perturb/layers.h"

namespace freebench::perturb {
namespace {

/// Swaps x[0] and x[-1], or x[0][0] and x[-1][-1] from two dimensions up.
Altered swap_ends(const at::Tensor& x, compare::Readout* readout) {
  if (x.dim() == 0 || x.size(0) * (x.dim() > 1 ? x.size(1) : 1) < 2) return {};
  const auto end = [](const at::Tensor& tensor, bool is_last) {
    const std::int64_t outer = std::min<std::int64_t>(tensor.dim(), 2);
    std::int64_t offset = tensor.storage_offset();
    for (std::int64_t dim = 0; is_last && dim < outer; ++dim)
      offset += (tensor.size(dim) - 1) * tensor.stride(dim);
    return intercept::plain_view(tensor, tensor.sizes().slice(outer), tensor.strides().slice(outer), offset);
  };
  const at::Tensor swapped = x.clone();
  end(swapped, false).copy_(end(x, true));
  end(swapped, true).copy_(end(x, false));
  return {.tensor = swapped, .change = compare::measure(swapped, x, {}, readout)};
}

const bool kChangeValue = add_layer("change_value", std::make_shared<FirstInput>(swap_ends));

}  // namespace
}  // namespace freebench::perturb
