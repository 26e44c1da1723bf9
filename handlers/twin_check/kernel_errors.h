// Works out the error states of one kernel's results. It needs numbers, not tensors, so it can be put off.
#pragma once

#include <optional>
#include <vector>

#include "handlers/twin_check/operands.h"
#include "handlers/twin_check/quantizer_check.h"
#include "handlers/twin_check/updates.h"
#include "rules/measurement.h"

namespace freebench::handlers {

class KernelErrors {
 public:
  struct Input {
    std::shared_ptr<rules::ErrorState> state;  ///< of the twin that it had before the call, if it had one
    bool is_overwritten = false;               ///< so its old values play no part

    const c10::StorageImpl* storage = nullptr;
    std::shared_ptr<const Update> update;  ///< one that begins with this call

    [[nodiscard]] bool has_state() const { return state && !is_overwritten; }
  };

  struct Result : perturb::ResultPair {
    compare::Lazy<std::int64_t> flip_count;
    bool keeps_few_flips = false;
    bool is_moved_by_noise = false;
    bool wants_own_error = false;
    bool has_dtypes_constant = false;
    std::optional<compare::Lazy<QuantizerCheck::Judged>> quantizer;
    bool is_tentative = false;  ///< see ErrorState::unrounded
    bool is_range = false;
  };

  /// With `keeps_lost_twins`, a twin stays even if it has gone over an edge that the program did not.
  KernelErrors(rules::PendingFindings& pending, bool keeps_lost_twins, rules::Kernel named, Operands measured,
               const Precision* hidden)
      : operands(std::move(measured)),
        pending_(&pending),
        keeps_lost_twins_(keeps_lost_twins),
        named_(std::move(named)),
        hidden_(hidden) {}

  /// In the order of the operands. `begins_argument` is false for the later items of a list.
  void add(Input input, bool begins_argument);
  [[nodiscard]] std::span<const Input> inputs() const { return inputs_; }
  [[nodiscard]] bool is_listwise() const { return list_size_ > 0; }

  /// The kernel with the precision of a result of this one; null for one that is not floating.
  const rules::KernelRef& kernel_for(const Precision* own);

  void place_on_tape(std::size_t position) { named_.position = position; }

  /// Before the first result. With `keep_inputs` it copies their states, which the results may replace.
  void begin(bool keep_inputs);
  /// Nothing if the result is to have no twin. A new cause goes among the pending findings.
  std::optional<rules::ErrorState> state_of(const Result& result);
  /// Gives a result's state to its storage.
  static void keep(rules::ErrorState state, const Result& result, rules::ErrorState& of_storage);
  /// All three, for a call that was put off; each result comes with the state of its storage. Throws Skipped.
  void conclude(std::span<const std::pair<Result, std::shared_ptr<rules::ErrorState>>> results);

  [[nodiscard]] Measurement measurement() const;

  Operands operands;
  double rate = 0;  ///< for an update: the share by which it decays its first operand, or moves it to another

 private:
  using States = c10::SmallVector<const rules::ErrorState*, 4>;

  [[nodiscard]] States states_for(std::size_t result) const;
  [[nodiscard]] std::shared_ptr<const Update> update_of(std::size_t input) const;
  [[nodiscard]] std::optional<std::size_t> moved_input(const Result& result) const;
  [[nodiscard]] std::optional<Distance> own_error_of(const Result& result, const States& inputs) const;
  void follow_update(const Result& result, rules::ErrorState& state) const;
  std::optional<rules::ErrorState> state_of_values(const Result& result);

  rules::PendingFindings* pending_;
  bool keeps_lost_twins_;
  rules::Kernel named_;
  rules::KernelRef kernel_;
  const Precision* hidden_;  // see Replay::hidden_precision
  c10::SmallVector<Input, 4> inputs_;
  c10::SmallVector<std::size_t, 4> arguments_;  // the first input of each
  std::size_t list_size_ = 0;                   // for a listwise operator
  States states_;                               // one per input; null where it is exact
  std::vector<rules::ErrorState> kept_;
  Measurement measured_;
  const Precision* first_precision_ = nullptr;  // of the first result, like the next
  const Precision* first_wide_ = nullptr;
};

}  // namespace freebench::handlers
