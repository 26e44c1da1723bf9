// Names each call, and decides by the filters and the budget whether it is checked.
#pragma once

#include <c10/util/FunctionRef.h>

#include "intercept/graph.h"
#include "session/step_scheduler.h"

namespace freebench {

struct Selection {
  Label label;                      ///< without an operator if the call was not named
  const Operator* named = nullptr;  ///< the operator that `label` names
  std::optional<Skip> skip = Skip::kFiltered;
  bool wants_vjp = false;                                      ///< even if the call itself is skipped
  bool only_weights = false;                                   ///< see CheckedCall
  std::uint64_t first_node = intercept::next_node().sequence;  ///< of autograd's, from before the call
};

/// Safe to use from several threads.
class Selector {
 public:
  Selector(handlers::Context& context, const StepScheduler& scheduler, std::string_view layer)
      : context_(context), scheduler_(scheduler), layer_(layer) {}

  /// For a layer that takes one operator at a time. Autograd's own calls are left to the vjps. The user's
  /// backward code may have side effects, so it gets no vjp: the operators within it are checked one by one.
  void select_call(const Operator& op, Selection& selection);
  /// For the shadow. Autograd's own calls take the name of the forward call that they serve.
  void select_kernels(const Operator& op, c10::function_ref<bool()> updates_chosen_weight,
                      Selection& selection);
  std::optional<Label> select_collective(const Operator& op);

  /// For the hand-written backward of the Function whose forward is about to run.
  std::optional<Label> select_backward(const Operator& op, const Source& source);

  /// Why every call that is named after this operator is left out, where that can be told without looking at
  /// it.
  std::optional<Skip> excludes(const Operator& op);
  /// Whether a call of this step has been selected.
  [[nodiscard]] bool has_selected() const { return has_selected_; }
  void begin_step();

 private:
  enum class Choice : std::uint8_t { kUnknown, kNever, kMaybe };

  Label label(const Operator& op);
  /// May fill in the label's place.
  std::optional<Skip> excludes(Label& label);

  handlers::Context& context_;
  const StepScheduler& scheduler_;
  std::string_view layer_;
  std::atomic<bool> has_selected_ = false;
  std::array<std::atomic<Choice>, 4096> choices_{};  // of the filter, by operator
  std::mutex mutex_;
  Suspects suspects_;  // in a step that checks only those
};

}  // namespace freebench
