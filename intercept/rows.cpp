#include "intercept/rows.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_unique.h>

#include "intercept/tensors.h"

namespace freebench::intercept {

std::optional<Rows> Rows::named_by(at::Tensor& indices, const at::Tensor& table, std::int64_t dim) {
  // On a device, finding the rows would make the host wait.
  const bool are_numbers = indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt;
  if (!table.is_cpu() || !indices.is_cpu() || !are_numbers || indices.numel() == 0 ||
      !is_small_part(indices.numel(), table.numel()) || dim < -table.dim() || dim >= table.dim())
    return std::nullopt;
  const std::int64_t size = table.size(dim);
  if (indices.min().item<std::int64_t>() < -size || indices.max().item<std::int64_t>() >= size)
    return std::nullopt;
  const auto [numbers, positions] =
      at::_unique(indices.remainder(size).to(at::kLong), /*sorted=*/true, /*return_inverse=*/true);
  if (!is_small_part(numbers.numel() * (table.numel() / size), table.numel())) return std::nullopt;
  indices = positions.to(indices.scalar_type());
  return Rows{.table = table, .dim = dim < 0 ? dim + table.dim() : dim, .numbers = numbers};
}

void Rows::write(const at::Tensor& whole, const at::Tensor& values) const {
  const at::AutoDispatchBelowADInplaceOrView unversioned;
  whole.index_copy_(dim, numbers, values.to(whole.scalar_type()));
}

}  // namespace freebench::intercept
