// Note [Plain values]
// Twins, tapes and measures know only real values as they lie in memory. A complex tensor is that memory with
// a last dimension of two; a conjugate or a negative view is that memory as it is; packed codes are its
// bytes. An operand loses its appearance when a call is taken up, and gets it back just before the kernel
// runs again.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace freebench::intercept {

struct Appearance {
  Appearance() = default;
  explicit Appearance(const at::Tensor& tensor, bool is_packed = false);

  [[nodiscard]] bool is_plain() const { return !is_complex && !is_negative && !packed_as; }

  /// A view of the memory of a tensor that appears so.
  [[nodiscard]] at::Tensor removed_from(const at::Tensor& tensor) const;

  /// The inverse, for values of any width. It is a view if the layout allows. Throws Skipped.
  [[nodiscard]] at::Tensor given_to(const at::Tensor& plain) const;

  bool is_complex = false;
  bool is_conjugate = false;
  bool is_negative = false;
  std::optional<at::ScalarType> packed_as;
};

/// Within an InternalOpsGuard.
inline at::Tensor plain_values(const at::Tensor& tensor) {
  return tensor.defined() ? Appearance(tensor).removed_from(tensor) : tensor;
}

}  // namespace freebench::intercept
