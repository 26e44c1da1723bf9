// One kernel's part of a reverse sweep over the wide run. Note [Error shares] defines a and e.
#pragma once

#include <map>

#include "grad/tape.h"

namespace freebench::grad {

class Pullback {
 public:
  /// Takes the results' adjoints, and puts back what the kernel overwrote.
  explicit Pullback(TapedKernel& kernel);

  [[nodiscard]] bool has_adjoints() const { return std::ranges::any_of(adjoints, &at::Tensor::defined); }
  /// Adds the vjps to the inputs' adjoints, and returns the sum of their <vjp, e>. Nothing if it has no
  /// derivative.
  std::optional<double> give_adjoints();
  /// The part of the results' <a, e> that a wide run on the program's own inputs has too.
  [[nodiscard]] double carried_in() const;
  /// With `as_real`, the program's own values.
  [[nodiscard]] std::vector<at::Tensor> operands(bool as_real) const;

  std::vector<at::Tensor> adjoints;                ///< of the results; undefined where there is none
  std::map<std::size_t, at::Tensor> wide_results;  ///< those that have one
  double along_results = 0;                        ///< their <a, e>

 private:
  void undo_writes();
  [[nodiscard]] std::vector<at::Tensor> vjps();

  TapedKernel& kernel_;
};

}  // namespace freebench::grad
