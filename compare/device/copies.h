// Copies that are put off, so that one launch can make many.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace freebench::compare {

class Copies {
 public:
  /// Neither may be used or written before make().
  void add(at::Tensor to, at::Tensor from) { waiting_.emplace_back(std::move(to), std::move(from)); }
  [[nodiscard]] bool empty() const { return waiting_.empty(); }
  void make();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> waiting_;
};

}  // namespace freebench::compare
