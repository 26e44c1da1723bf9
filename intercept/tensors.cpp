#include "intercept/tensors.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>

namespace freebench::intercept {
namespace {

bool may_overlap_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 6> dims;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim)
    dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  std::ranges::sort(dims);
  std::int64_t covered = 1;
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride < covered) return true;
    covered += stride * (size - 1);
  }
  return false;
}

}  // namespace

std::optional<Skip> skip_reason(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrapped(
      {Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched, Key::Functionalize});
  const c10::DispatchKeySet keys = tensor.key_set();
  if (keys.has(Key::Python)) return Skip::kSubclass;
  if (keys.has_any(kWrapped)) return Skip::kTransformed;
  if (tensor.is_nested() || tensor.layout() != at::kStrided || tensor.is_quantized()) return Skip::kLayout;
  if (tensor.is_meta() || tensor._is_zerotensor() || !tensor.has_storage() || tensor.is_xla() ||
      tensor.is_lazy()) {
    return Skip::kNoData;
  }
  // FSDP frees a parameter by shrinking its storage.
  if (tensor.numel() > 0 && tensor.storage().nbytes() == 0) return Skip::kNoData;
  if (tensor.is_complex()) return Skip::kComplex;
  if (tensor.is_floating_point() && tensor.element_size() == 1) return Skip::kFloat8;
  return std::nullopt;
}

bool is_out_of_memory(const std::exception& error) {
  const std::string_view text = error.what();  // one that has come through Python keeps nothing else
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         text.find("can't allocate memory") != std::string_view::npos ||
         text.find("out of memory") != std::string_view::npos;
}

std::int64_t extent_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  std::int64_t extent = 1;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) extent += (tensor.size(dim) - 1) * tensor.stride(dim);
  return extent;
}

at::Tensor plain_view(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                      std::int64_t offset) {
  if (!base.is_cpu()) return base.as_strided(sizes, strides, offset);  // a backend may keep more than these
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return view;
}

at::Tensor copy_of(const at::Tensor& tensor) {
  if (may_overlap_itself(tensor)) {
    return tensor.as_strided({extent_of(tensor)}, {1})
        .clone()
        .as_strided(tensor.sizes(), tensor.strides(), 0);
  }
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  if (!may_overlap_itself(tensor)) return tensor.to(dtype);
  return tensor.as_strided({extent_of(tensor)}, {1})
      .to(dtype)
      .as_strided(tensor.sizes(), tensor.strides(), 0);
}

at::Tensor moved(const at::Tensor& tensor, at::Device device) {
  if (!tensor.defined() || tensor.device() == device || tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return tensor;
  if (extent_of(tensor) > 2 * tensor.numel() || tensor.is_neg())
    return tensor.to(device, tensor.scalar_type());
  return tensor.as_strided({extent_of(tensor)}, {1})
      .to(device, tensor.scalar_type())
      .as_strided(tensor.sizes(), tensor.strides(), 0);
}

void overwrite(const at::Tensor& target, const at::Tensor& values) {
  const at::AutoDispatchBelowADInplaceOrView unversioned;
  at::Tensor to = target;
  at::Tensor from = values;
  for (std::int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) != 0 || target.size(dim) <= 1) continue;
    to = to.narrow(dim, 0, 1);  // an expanded dimension holds one value
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
}

}  // namespace freebench::intercept
