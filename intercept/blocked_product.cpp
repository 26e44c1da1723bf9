#include "intercept/blocked_product.h"

#include <ATen/core/Tensor.h>

#include <cmath>

namespace freebench::intercept {

at::Tensor product_in_blocks(std::span<const c10::IValue> arguments, at::Device device, std::int64_t bytes) {
  constexpr std::int64_t kShortestSide = 128;
  const bool has_bias = arguments.size() > 2;
  const at::Tensor& left = arguments[has_bias ? 1 : 0].toTensor();
  const at::Tensor& right = arguments[has_bias ? 2 : 1].toTensor();
  const auto side =
      std::max(kShortestSide, static_cast<std::int64_t>(std::sqrt(bytes / (3 * left.element_size()))));
  const auto block = [&](const at::Tensor& matrix, std::int64_t row, std::int64_t column) {
    return matrix.slice(0, row, row + side).slice(1, column, column + side);
  };
  const auto there = [&](const at::Tensor& each) { return each.to(device, each.scalar_type()); };
  at::Tensor product = left.new_empty({left.size(0), right.size(1)});
  for (std::int64_t row = 0; row < product.size(0); row += side) {
    for (std::int64_t column = 0; column < product.size(1); column += side) {
      const at::Tensor sum = there(block(left, row, 0)).mm(there(block(right, 0, column)));
      for (std::int64_t inner = side; inner < left.size(1); inner += side)
        sum.addmm_(there(block(left, row, inner)), there(block(right, inner, column)));
      block(product, row, column).copy_(sum);
    }
  }
  if (!has_bias) return product;
  const at::Scalar beta = arguments[3].toScalar();
  product.mul_(arguments[4].toScalar());
  return beta.equal(0) ? product : product.add_(arguments[0].toTensor(), beta);
}

}  // namespace freebench::intercept
