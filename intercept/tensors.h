// What freebench needs to know about a tensor before it touches one.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/skip.h"

namespace freebench::intercept {

/// Why the tensor's values cannot be read as plain strided memory.
std::optional<Skip> skip_reason(const at::Tensor& tensor);

/// A floating tensor, and neither a Python number that was wrapped into one, nor two packed values in each
/// element.
inline bool is_floating(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.scalar_type() != at::kFloat4_e2m1fn_x2 &&
         !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// Whether it is an allocator's, on the host or on a device.
bool is_out_of_memory(const std::exception& error);

/// Null if it has none.
inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// Whether some values are so few among so many that working on them alone pays.
inline bool is_small_part(std::int64_t part, std::int64_t whole) {
  return whole >= (1 << 16) && 8 * part <= whole;
}

/// How many elements of storage lie from the tensor's first element to its last.
std::int64_t extent_of(const at::Tensor& tensor);

/// What as_strided gives, without the dispatcher and without a link to `base` that autograd would follow.
at::Tensor plain_view(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                      std::int64_t offset);

/// A copy with the same strides, since kernels, and so last bits, depend on them.
at::Tensor copy_of(const at::Tensor& tensor);

/// In another dtype, without filling out the dimensions that are only expanded.
at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype);

/// On another device, with the same strides. A Python number stays as it is.
at::Tensor moved(const at::Tensor& tensor, at::Device device);

/// Writes `values` into `target`, converted. Autograd does not count it as a change of `target`.
void overwrite(const at::Tensor& target, const at::Tensor& values);

}  // namespace freebench::intercept
