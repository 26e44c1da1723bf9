// Note [Constants from a dtype]
// A program that guards with finfo(x.dtype).eps computes another function in each dtype. The twin keeps the
// program's constant, so it cannot show that. Instead the step is replayed with the constant that a wide
// program would have. A constant is suspect only if the code around it uses finfo: 1/128 may be bfloat16's
// eps, or half a texel.
#pragma once

#include <span>
#include <vector>

#include "intercept/replay.h"

namespace freebench::perturb {

/// The constants of one call that equal a limit of a 16-bit dtype, and what would stand in their place.
class WideConstants {
 public:
  /// `wide` are the call's operands, in `dtype`.
  WideConstants(const intercept::Replay& replay, std::span<const at::Tensor> wide, at::ScalarType dtype);

  /// Null if it has none.
  [[nodiscard]] const Precision* limits_of() const { return narrow_; }
  /// Whether they are its largest values, and not its eps or its smallest.
  [[nodiscard]] bool are_large() const { return are_large_; }

  /// Runs the call with them, without writing into `tensors`. Zeros and infinities keep the program's
  /// constants, which are there to guard them.
  [[nodiscard]] std::vector<at::Tensor> run(const intercept::Replay& replay,
                                            std::span<const at::Tensor> tensors) const;

 private:
  std::optional<double> replacement(double constant, at::ScalarType of_values);

  at::ScalarType dtype_;
  const Precision* narrow_ = nullptr;
  bool are_large_ = false;
  std::vector<std::pair<std::size_t, double>> arguments_;
  std::vector<std::pair<std::size_t, double>> operands_;
};

/// The call's results on copies of the operands that it writes.
std::vector<at::Tensor> run_on_copies(const intercept::Replay& replay, std::span<const at::Tensor> tensors,
                                      at::ScalarType dtype);

}  // namespace freebench::perturb
