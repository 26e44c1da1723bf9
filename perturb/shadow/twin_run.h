// One kernel's second run, on the twins.
#pragma once

#include "perturb/shadow/quantization.h"
#include "perturb/shadow/shadow.h"

namespace freebench::perturb {

/// Use it within Shadow::exclusively.
class TwinRun {
 public:
  struct Input {
    TwinRef twin;                 ///< null if the operand is exact and not written
    bool had_twin = false;        ///< before this call
    bool is_overwritten = false;  ///< so its old values play no part
  };

  TwinRun(Shadow& shadow, CheckedCall& checked)
      : shadow_(shadow), checked_(checked), replay_(*checked.replay) {}

  /// Before the real call: gathers the twins. Returns why there is to be no second run, or throws Skipped.
  std::optional<Skip> gather();
  /// After it: runs the kernel, and pairs the results with their twins. Throws Skipped.
  void run();
  /// Once those are judged: keeps the twins that the handler has not given up.
  void seal();

  /// Before run(): leaves the device's memory, if the call can run wide on the host. Returns whether it has.
  bool move_to_host();

  /// Whether an operand holds integers of its own in its twin.
  [[nodiscard]] bool has_own_choices() const;

  [[nodiscard]] bool has_narrow_levels() const { return quantization && quantization->has_narrow_levels(); }

  at::ScalarType dtype = at::kDouble;        ///< that it computes in
  c10::SmallVector<Input, 4> inputs;         ///< one per operand, like the next
  std::vector<at::Tensor> wide;              ///< what the twin runs on
  std::optional<Quantization> quantization;  ///< if the twins pass through it
  /// If a handler sets it, it may replace the twin's results before they are stored.
  std::function<void(std::vector<at::Tensor>&)> probe;

 private:
  [[nodiscard]] bool is_backward() const { return checked_.label.stage == Stage::kBackward; }
  [[nodiscard]] std::optional<at::ScalarType> floating_dtype() const;
  [[nodiscard]] at::ScalarType dtype_of_call(at::ScalarType coarsest) const;
  /// Whether the second run takes the operand as floating.
  [[nodiscard]] bool is_widened(std::size_t operand) const;
  /// In which the twin of this tensor is kept, if that is floating.
  [[nodiscard]] at::ScalarType dtype_of_twin(const at::Tensor& real) const;
  [[nodiscard]] std::optional<at::ScalarType> dtype_argument() const;
  [[nodiscard]] std::int64_t bytes_needed() const;
  [[nodiscard]] bool may_run_on_host() const;
  void choose_side(std::int64_t bytes);
  void make_room_for_results();
  void gather_operand(std::size_t index);
  at::Tensor wide_operand(std::size_t index, at::ScalarType own);
  void find_twin(std::size_t index, Input& input);
  [[nodiscard]] std::vector<at::Tensor> wide_results() const;
  /// Each returns false if the result is to have no twin.
  bool add(ResultPair pair);
  bool add_integers(ResultPair pair);
  void store(ResultPair& pair);
  /// Null unless the operand is a table of which only some rows are used.
  [[nodiscard]] const intercept::Rows* rows_of(std::optional<std::size_t> operand) const {
    return operand == 0 ? replay_.rows() : nullptr;
  }
  [[nodiscard]] Part part_of(const at::Tensor& real, std::optional<std::size_t> operand) const {
    return rows_of(operand) != nullptr ? Part(*rows_of(operand)) : Part(real);
  }

  Shadow& shadow_;
  CheckedCall& checked_;
  intercept::Replay& replay_;
  c10::SmallVector<const c10::StorageImpl*, 4> wide_storages_;  // sorted
  c10::SmallVector<at::Tensor, 2> written_;  // these twins are behind their tensors, so they must stay whole
  std::int64_t operand_bytes_ = 0;
  Samples::Taken sampled_;
};

}  // namespace freebench::perturb
