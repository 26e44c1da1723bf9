// The traces of one kernel call's results. It needs numbers, not tensors, so it can be put off.
#pragma once

#include <optional>
#include <vector>

#include "shadow/observation.h"
#include "shadow/shadow.h"

namespace freebench::shadow {

/// A few near-ties flip in any run. With fewer flips than this, the twin takes the program's choices.
inline constexpr std::int64_t kLeastFlips = 8;

class Judgement {
 public:
  struct Input {
    std::shared_ptr<Trace> trace;  ///< of the twin that it had before the call, if it had one
    bool is_overwritten = false;   ///< so its old values play no part
    bool is_gradient = false;
    const c10::StorageImpl* storage = nullptr;
    std::shared_ptr<const Update> update;  ///< one that begins with this call

    [[nodiscard]] bool is_traced() const { return trace && !is_overwritten; }
  };

  struct Result {
    enum class Sort : std::uint8_t {
      kFloating,
      kStatistic,  ///< it only accompanies the first result
      kChoices,
      kPivots,
    };
    Sort sort = Sort::kStatistic;
    std::size_t index = 0;
    std::optional<std::size_t> written;  ///< the operand that it is
    at::DimVector shape;
    const compare::Precision* own = nullptr;
    const compare::Precision* wide = nullptr;
    compare::Later<compare::Measures> measured;
    compare::Later<std::int64_t> flips;
    bool keeps_few_flips = false;
    bool covers_storage = true;
    bool varies = false;
    bool absorbs = false;
  };

  Judgement(Shadow& shadow, Kernel named, Operands operands, std::optional<at::ScalarType> hidden_autocast)
      : operands(std::move(operands)),
        shadow_(&shadow),
        named_(std::move(named)),
        hidden_autocast_(hidden_autocast) {}

  /// In the order of the operands. `begins_argument` is false for the later items of a list.
  void add(Input input, bool begins_argument);
  [[nodiscard]] std::span<const Input> inputs() const { return inputs_; }
  [[nodiscard]] bool is_listwise() const { return list_size_ > 0; }

  /// Names the precision of the call as a whole, before any result.
  void set_precision(const compare::Precision& precision) { named_.precision = &precision; }
  [[nodiscard]] const Kernel& named() const { return named_; }
  /// The kernel with the precision of a result of this one; null for one that is not floating.
  const KernelRef& kernel_for(const compare::Precision* own);

  /// Before the first result. With `keep_inputs` it copies their traces, which the results may replace.
  void begin(bool keep_inputs);
  /// Nothing if the result is to have no twin. A new cause goes on the tape.
  std::optional<Trace> trace_of(const Result& result, const Scene* scene);
  /// Gives a result's trace to its storage.
  static void keep(Trace trace, const Result& result, Trace& of_storage);
  /// All three, for a call that was put off; each result comes with the trace of its storage. Throws Skipped.
  void conclude(std::span<const std::pair<Result, std::shared_ptr<Trace>>> results);

  [[nodiscard]] Measurement measurement() const;

  Operands operands;

 private:
  using Traces = c10::SmallVector<const Trace*, 4>;

  [[nodiscard]] Traces traces_for(std::size_t result) const;
  [[nodiscard]] std::shared_ptr<const Update> update_of(std::size_t input) const;
  [[nodiscard]] std::optional<std::size_t> moved_input(const Result& result) const;
  std::optional<Trace> follow_floating(const Result& result, const Scene* scene);

  Shadow* shadow_;
  Kernel named_;
  KernelRef kernel_;
  std::optional<at::ScalarType> hidden_autocast_;
  c10::SmallVector<Input, 4> inputs_;
  c10::SmallVector<std::size_t, 4> arguments_;  // the first input of each
  std::size_t list_size_ = 0;                   // for a listwise operator
  Traces traces_;                               // one per input; null where it is exact
  std::vector<Trace> kept_;
  Measurement measured_;
  double first_ordinary_ = 0;  // of the first result, like the next
  const compare::Precision* first_precision_ = nullptr;
};

}  // namespace freebench::shadow
