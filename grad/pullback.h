// One kernel's part of a reverse sweep over the wide run.
#pragma once

#include <map>

#include "grad/tape.h"

namespace freebench::grad {

class Pullback {
 public:
  /// Takes the results' adjoints, and puts back what the kernel overwrote.
  explicit Pullback(TapedKernel& kernel);

  [[nodiscard]] bool has_adjoints() const { return std::ranges::any_of(adjoints, &at::Tensor::defined); }
  /// Adds the vjps to the inputs' adjoints. Returns whether it has a derivative.
  bool give_adjoints();
  /// The wide ones.
  [[nodiscard]] std::vector<at::Tensor> operands() const;

  std::vector<at::Tensor> adjoints;                ///< of the results; undefined where there is none
  std::map<std::size_t, at::Tensor> wide_results;  ///< those that have one

 private:
  void undo_writes();
  [[nodiscard]] std::vector<at::Tensor> vjps();

  TapedKernel& kernel_;
};

}  // namespace freebench::grad
