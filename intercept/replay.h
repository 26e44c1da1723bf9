// A call that is safe to run again.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <vector>

#include "common/precision.h"
#include "intercept/appearance.h"
#include "intercept/generators.h"
#include "intercept/hook.h"
#include "intercept/rows.h"

namespace freebench::intercept {

/// A tensor among a call's arguments.
struct Operand {
  at::Tensor tensor;
  const Argument* argument;
  bool required_grad;
  bool is_leaf;           ///< of autograd's graph, or a view of one
  Appearance appearance;  ///< of the program's tensor, of which `tensor` has the plain values

  [[nodiscard]] bool is_written() const { return argument->use != Argument::Use::kRead; }
  [[nodiscard]] bool is_input() const {
    return argument->use == Argument::Use::kRead || argument->use == Argument::Use::kUpdate ||
           argument->is_scratch;
  }
};

/// How a second run departs from the first, apart from its tensors.
struct Variation {
  std::optional<at::ScalarType> widen_to;  ///< narrower dtype arguments become this, and autocast is off
  bool on_cpu = false;                     ///< device arguments become the CPU
  bool with_graph = false;                 ///< autograd records the run
  std::span<const at::Tensor> results;     ///< the program's, for a reference
};

/// Makes a wider run hand one operand on as one result, and leave the others undefined: so a rounding is left
/// out.
struct PassThrough {
  std::size_t operand = 0;
  std::size_t result = 0;
  std::size_t results = 1;
  bool is_on = false;  ///< a later call may turn it on
};

/// Brings an argument that is no tensor into line with tensors that have become `dtype`.
void widen(const Argument& argument, bool is_factory, bool was_double, at::ScalarType dtype,
           c10::IValue& value);
/// Adds the results that a reference has left out.
void complete_results(const Operator& op, std::vector<c10::IValue>& results);

/// Holds what is needed to repeat a call: its arguments, random state, autocast and grad mode.
///
/// Create it before the real call, in the program's own modes; call everything else within an
/// InternalOpsGuard: prepare(), the real call, finish(), then run() any number of times.
class Replay {
 public:
  /// What it takes beside plain tensors of 16 bits or more.
  enum class Takes : std::uint8_t { kNothing, kComplex, kComplexAndFloat8 };

  explicit Replay(const Call& call, Takes takes = Takes::kNothing);

  [[nodiscard]] const Operator& op() const { return *op_; }
  [[nodiscard]] std::span<const c10::IValue> arguments() const { return arguments_; }
  [[nodiscard]] std::span<c10::IValue> arguments() { return arguments_; }
  [[nodiscard]] std::span<const Operand> operands() const { return operands_; }
  [[nodiscard]] std::span<Operand> operands() { return operands_; }
  [[nodiscard]] at::Device device() const { return device_; }

  [[nodiscard]] std::optional<at::ScalarType> autocast() const { return autocast_; }
  [[nodiscard]] const GeneratorStates& generators() const { return before_; }

  [[nodiscard]] bool may_draw() const { return !before_.states().empty(); }

  /// Whether autograd was recording, and some operand required a gradient.
  [[nodiscard]] bool records_graph() const { return recorded_graph_; }

  /// To what autocast or TF32 may have lowered kernels within this call, without any result showing it; or
  /// null.
  [[nodiscard]] const Precision* hidden_precision() const { return hidden_precision_; }
  /// Whether the last bits of a repeat may differ for no fault.
  [[nodiscard]] bool adds_in_any_order() const { return !device_.is_cpu() && op_->is(Family::kAtomics); }
  /// Whether no operand or result has lost an appearance; see Note [Plain values].
  [[nodiscard]] bool is_plain() const { return is_plain_; }

  /// Whether it only moves values to another device.
  [[nodiscard]] bool is_transfer() const;

  /// Why this call cannot be run again.
  [[nodiscard]] std::optional<Skip> skip_reason() const { return skip_reason_; }

  /// From now on only a reference may stand in for the operator.
  void forbid_repeat(Skip reason) { no_repeat_ = no_repeat_.value_or(reason); }
  [[nodiscard]] bool may_repeat() const { return !no_repeat_; }

  /// Before prepare(): see Note [A lookup costs its rows]. `may_renumber` is asked of the indices.
  void keep_only_rows(c10::function_ref<bool(const at::Tensor&)> may_renumber);
  /// If so, the first operand holds only these rows of the table; and so does the first result, if it is
  /// written.
  [[nodiscard]] const Rows* rows() const { return rows_.get(); }
  /// The operand as the program has it.
  [[nodiscard]] const at::Tensor& whole(std::size_t operand) const {
    return operand == 0 && rows_ ? rows_->table : operands_[operand].tensor;
  }

  /// From now on a wider run takes and gives tensors on the host. A product still uses the device, in blocks
  /// of so many bytes.
  void widen_on_host(std::int64_t block_bytes) { block_bytes_ = block_bytes; }
  [[nodiscard]] bool widens_on_host() const { return block_bytes_.has_value(); }
  /// Where a wider run wants an operand that the program has on this device.
  [[nodiscard]] at::Device wide_side(at::Device own) const { return block_bytes_ ? at::kCPU : own; }

  /// Notes the generators. With `keep_operands`, operands that the call will overwrite are replaced by
  /// copies.
  void prepare(bool keep_operands);

  /// Returns the real call's results: the operands that its schema says it writes, then the tensors that it
  /// made.
  std::vector<at::Tensor> finish(const Call& call);

  /// Whether a result is new, and not only an operand again, as from `to` when it has nothing to do.
  [[nodiscard]] bool is_new(const at::Tensor& result) const;

  /// Runs the operator on `tensors`, one for each operand, and returns results in the order of finish().
  /// It writes into `tensors` as the real call did into its own. It draws the same numbers, from copies of
  /// the generators. Throws Skipped.
  [[nodiscard]] std::vector<at::Tensor> run(std::span<const at::Tensor> tensors,
                                            const Variation& variation) const;

  /// Lets go of the program's tensors. run() still works, on tensors that have the same shapes.
  void release_tensors();

  std::shared_ptr<PassThrough> pass_through;  ///< may be null

 private:
  [[nodiscard]] std::optional<Skip> refuses(const at::Tensor& tensor) const;
  [[nodiscard]] std::vector<c10::IValue> stack_for(std::span<const at::Tensor> tensors,
                                                   const Variation& variation) const;
  void take(const Argument& argument, const at::Tensor& tensor);
  void note_precision();
  void invoke_kernel(std::vector<c10::IValue>& stack, const Variation& variation) const;
  [[nodiscard]] std::vector<at::Tensor> run_plainly(std::span<const at::Tensor> tensors,
                                                    const Variation& variation) const;
  void invoke(std::vector<c10::IValue>& stack, const Variation& variation) const;
  void append_made(std::span<const c10::IValue> returned, std::vector<at::Tensor>& results) const;

  const Operator* op_;
  c10::SmallVector<c10::IValue, 6>
      arguments_;  // with a placeholder for each tensor, so that only operands_ holds them
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<const c10::StorageImpl*, 4> storages_;  // of the operands, sorted, from finish() on
  std::vector<at::Tensor> written_;
  std::shared_ptr<const Rows> rows_;
  at::Device device_ = at::kCPU;
  std::optional<Skip> skip_reason_;
  std::optional<Skip> no_repeat_;
  std::optional<std::int64_t> block_bytes_;
  const Precision* hidden_precision_ = nullptr;
  std::optional<at::ScalarType> autocast_;
  bool recorded_graph_ = false;
  bool was_double_ = false;
  bool was_integer_ = false;  // the first operand, likewise
  Takes takes_;
  bool is_plain_ = true;

  GeneratorStates before_;
  GeneratorStates after_;
};

}  // namespace freebench::intercept
