// Answers the rules' questions about a kernel's tensors.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "compare/measures.h"
#include "perturb/checked_call.h"
#include "rules/observation.h"

namespace freebench::handlers {

/// It measures only when it is asked, unless it was told to measure ahead.
class Operands final : public rules::Experiments {
 public:
  /// Both must outlast it, or the call of measure_ahead().
  Operands(const intercept::Replay& replay, const std::vector<at::Tensor>& wide)
      : replay_(&replay), wide_(&wide) {}

  /// For a call that was not seen.
  Operands() : ahead_(Ahead()) {}

  /// For a call that writes: its operands as they were, if they have been kept.
  std::vector<at::Tensor> before;

  /// The result that the next questions are about.
  void turn_to(const perturb::ResultPair& result) { result_ = &result; }
  /// For a step that defers. Error states will tell what the operands for which `has_state` is true held.
  void measure_ahead(compare::Readout& readout, c10::function_ref<bool(std::size_t)> has_state);

  [[nodiscard]] bool has_tensors() const override { return !ahead_; }
  [[nodiscard]] std::optional<Distance> on_real_inputs() const override;
  [[nodiscard]] std::optional<Distance> with_same_underflow() const override;
  [[nodiscard]] std::size_t operand_count() const override {
    return ahead_ ? ahead_->count : replay_->operands().size();
  }
  [[nodiscard]] rules::InputValues input_values() const override;

 private:
  /// One run answers for all results of a call that has many.
  using Runs = std::map<at::ScalarType, std::vector<at::Tensor>>;
  struct Content {
    compare::Lazy<Measures> against_itself;
    bool is_constant;  // a Python number
  };
  struct Ahead {
    std::size_t count;
    bool has_non_finite_constant;
    std::vector<Content> contents;
  };

  /// How far the real result is from a wider run in which `choose(real, twin)` stands for each floating
  /// operand.
  std::optional<Distance> experiment(Runs& runs, const auto& choose) const;
  [[nodiscard]] bool has_non_finite_constant() const;
  std::vector<Content> contents(compare::Readout* readout,
                                c10::function_ref<bool(std::size_t)> is_left_out) const;

  const intercept::Replay* replay_ = nullptr;
  const std::vector<at::Tensor>* wide_ = nullptr;
  const perturb::ResultPair* result_ = nullptr;
  std::optional<Ahead> ahead_;
  mutable Runs on_real_inputs_;
  mutable Runs with_same_underflow_;
};

}  // namespace freebench::handlers
