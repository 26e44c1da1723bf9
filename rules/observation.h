// One result of one kernel, measured against its twin.
#pragma once

#include <optional>
#include <span>

#include "common/measures.h"
#include "rules/error_state.h"
#include "rules/usual_size.h"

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
  [[nodiscard]] virtual bool is_mostly_underflow(const Distance& distance) const = 0;

  [[nodiscard]] virtual std::size_t operand_count() const = 0;
  [[nodiscard]] virtual bool has_floating_operand() const = 0;
  [[nodiscard]] virtual InputValues input_values() const = 0;
  /// The error of a small view may be far from that of its whole storage.
  [[nodiscard]] virtual double error_of_small_views() const = 0;
  /// The norm and the size of the only operand, which has no twin.
  [[nodiscard]] virtual std::pair<double, std::int64_t> only_operand() const = 0;
};

struct Observation {
  const KernelRef& kernel;
  const Experiments& experiments;
  std::span<const ErrorState* const> inputs;  ///< of the operands that have twins and that it depends on
  std::span<const std::int64_t> shape;
  const Precision& own;   ///< of the result
  const Precision& wide;  ///< the coarsest that its twin was computed in
  const Distance& distance;
  UsualSize* usual = nullptr;  ///< of this result in earlier steps
  bool absorbs = false;        ///< it is an iteration of a loop, and lost much of its increment
  bool varies = false;         ///< a repeat on the same inputs gave another result
  /// It adds or clamps at its dtype's eps, or clamps near its largest number, and the twin does not.
  bool has_dtypes_constant = false;
  const Quantizer* quantizer = nullptr;  ///< if the kernel is one
  bool shifts_levels = false;            ///< it adds a zero point, or takes it away
  bool is_range = false;                 ///< see Cause::is_of_range
};

}  // namespace freebench::rules
