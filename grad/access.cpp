#include <ATen/ops/arange.h>

#include "grad/tape.h"

namespace freebench::grad {
namespace {

at::Tensor view_of(const Access& access, const at::Tensor& flat) {
  return intercept::plain_view(flat, access.sizes, access.strides, access.offset);
}

/// Whether no two elements lie at one address, as far as the strides show it.
bool is_spread_out(const at::Tensor& view) {
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 6> dims;
  for (std::int64_t d = 0; d < view.dim(); ++d) {
    if (view.size(d) > 1) dims.emplace_back(view.stride(d), view.size(d));
  }
  std::ranges::sort(dims);
  std::int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return false;
    span += stride * (size - 1);
  }
  return true;
}

}  // namespace

at::Tensor Access::read(const at::Tensor& flat) const {
  return rows ? rows->read(view_of(*this, flat)) : view_of(*this, flat);
}

void Access::write(const at::Tensor& flat, const at::Tensor& values) const {
  rows ? rows->write(view_of(*this, flat), values) : intercept::overwrite(view_of(*this, flat), values);
}

void Access::add(const at::Tensor& flat, const at::Tensor& values) const {
  if (rows) return write(flat, read(flat).add(values));
  std::vector<std::int64_t> distinct(sizes.begin(), sizes.end());
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (strides[d] == 0) distinct[d] = std::min<std::int64_t>(sizes[d], 1);
  }
  const at::Tensor view = intercept::plain_view(flat, distinct, strides, offset);
  if (is_spread_out(view)) return void(view.add_(values.sum_to_size(distinct)));
  const at::Tensor addresses = at::arange(flat.numel(), flat.options().dtype(at::kLong));
  flat.index_add_(0, view_of(*this, addresses).reshape(-1), values.reshape(-1).to(flat.scalar_type()));
}

}  // namespace freebench::grad
