// Attention in plain operators, a few rows of scores at a time.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

namespace freebench::perturb {

/// Tensors are [batch, heads, positions, features]. Keys and values may have fewer heads.
struct Attention {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;  ///< may be undefined
  double scale = 1;
  bool is_from_the_end = false;  ///< the last query lines up with the last key, not the first with the first
  std::optional<std::int64_t> left;   ///< how many keys before its own a query sees
  std::optional<std::int64_t> right;  ///< and after

  /// The output, and the log of each row's sum of exponentials.
  [[nodiscard]] std::array<at::Tensor, 2> forward() const;
  /// Of each row.
  [[nodiscard]] at::Tensor largest_scores() const;
  /// The gradients of query, key, value and, `with_bias`, the bias. As in the kernels, the two results of
  /// forward are taken as given: they may come from more keys than these.
  [[nodiscard]] std::array<at::Tensor, 4> backward(const at::Tensor& gradient, const at::Tensor& output,
                                                   const at::Tensor& log_sums, bool with_bias) const;

 private:
  [[nodiscard]] std::int64_t rows_at_once() const;
  [[nodiscard]] at::Tensor scores(const at::Tensor& keys, std::int64_t first, std::int64_t last) const;
};

}  // namespace freebench::perturb
