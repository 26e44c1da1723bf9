// One result of one kernel, measured against its twin.
#pragma once

#include <optional>
#include <span>

#include "common/measures.h"
#include "rules/error_state.h"

namespace freebench::rules {

/// What a kernel's inputs held before the call, as far as can still be told.
struct InputValues {
  bool nan = false;
  bool infinity = false;
  bool zero = false;
  bool as_constant = false;  ///< the program passed a NaN or an infinity as a number
};

/// What a rule may ask about a kernel's tensors. An answer may take a pass over them, or a run.
class Experiments {
 public:
  virtual ~Experiments() = default;

  /// False in a step that defers. The next two then give nothing, as they do if the inputs were overwritten.
  [[nodiscard]] virtual bool has_tensors() const = 0;
  /// The result against a wide run on the program's own inputs.
  [[nodiscard]] virtual std::optional<Distance> on_real_inputs() const = 0;
  /// The result against a wide run on the twins, with the values that underflowed in the program.
  [[nodiscard]] virtual std::optional<Distance> with_same_underflow() const = 0;

  [[nodiscard]] virtual std::size_t operand_count() const = 0;
  [[nodiscard]] virtual InputValues input_values() const = 0;
};

struct Observation {
  const KernelRef& kernel;
  const Experiments& experiments;
  std::span<const ErrorState* const> inputs;  ///< of the operands that have twins and that it depends on
  std::span<const std::int64_t> shape;
  const Precision& own;   ///< of the result
  const Precision& wide;  ///< the coarsest that its twin was computed in
  const Distance& distance;
  std::size_t result = 0;
  const Distance* own_error = nullptr;   ///< Experiments::on_real_inputs, if that has been measured
  bool is_moved_by_noise = false;        ///< the twin is no wider, and only its inputs differ a little
  const Quantizer* quantizer = nullptr;  ///< if the kernel is one
  bool is_range = false;                 ///< see Cause::is_of_range
};

}  // namespace freebench::rules
