// Note [A lookup costs its rows]
// A call that reads or writes a few rows of a large table is run again on a small table of those rows alone,
// with its indices renumbered.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace freebench::intercept {

struct Rows {
  /// Nothing unless `indices` names few of the table's rows, and all validly. Also renumbers them.
  static std::optional<Rows> named_by(at::Tensor& indices, const at::Tensor& table, std::int64_t dim);

  /// For the table, or another tensor of its shape.
  [[nodiscard]] at::Tensor read(const at::Tensor& whole) const { return whole.index_select(dim, numbers); }
  /// Autograd does not count it as a change of `whole`.
  void write(const at::Tensor& whole, const at::Tensor& values) const;

  at::Tensor table;
  std::int64_t dim;
  at::Tensor numbers;  ///< rising
};

}  // namespace freebench::intercept
